"""The handles of a quantizing group's calls, as PyTorch's C++ and Python code expect them."""

import datetime
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...errors import CommTimeoutError
from ...exactness import never_traced
from ...transport.threads import in_background
from ...transport.work import Work, future_of


class BackendWork(dist.Work):
    """For quantized calls. `work` is the last of them, or None if none is left to wait for."""

    def __init__(self, work: Work | None, outputs: list[torch.Tensor], after_wait: Callable[[Any], None]) -> None:
        super().__init__()
        self._work, self._outputs, self._after_wait = work, outputs, after_wait

    @never_traced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise CommTimeoutError(f"the call did not complete in {timeout.total_seconds():g} s")
                time.sleep(1e-4)
        if self._work:
            self._work.wait()
            self._after_wait(self._work)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    @never_traced
    def get_future(self) -> torch.futures.Future[Any]:
        outputs = self._outputs
        if self._work and outputs[0].is_cuda:
            return future_of(self._work, lambda: outputs)
        if self._work:
            # A callback may wait for another collective, as PowerSGD's do, so it cannot run where the calls do.
            ended: torch.futures.Future[None] = torch.futures.Future()
            result = ended.then(lambda _: self.result())
            future_of(self._work, list).then(lambda _: in_background(lambda: ended.set_result(None)))
            return result
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[*{x.device for x in outputs if x.is_cuda}])
        future.set_result(outputs)
        return future


class NcclWork(dist.Work):
    """For an exact call. It is NCCL's own `work`, except that the group learns when it has been waited for."""

    def __init__(self, work: Any, after_wait: Callable[[Any], None]) -> None:
        super().__init__()
        self._work, self._after_wait = work, after_wait

    @never_traced
    def wait(self, *args: Any, **kwargs: Any) -> bool:
        has_completed = self._work.wait(*args, **kwargs)
        self._after_wait(self._work)
        return has_completed


def _forward(name: str) -> Callable[..., Any]:
    return never_traced(lambda self, *args: getattr(self._work, name)(*args))


for _name in vars(dist.Work).keys() - vars(NcclWork).keys() - {"boxed", "unbox"}:
    if not _name.startswith(("__", "_pybind")):
        setattr(NcclWork, _name, _forward(_name))
