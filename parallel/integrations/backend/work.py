"""The handles of a quantizing group's calls, as PyTorch's C++ and Python code expect them."""

import datetime
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from ...errors import CommTimeoutError
from ...exactness import never_traced
from ...transport.threads import in_background, poll
from ...transport.work import Work, future_of
from .backlog import finish


class BackendWork(dist.Work):
    """For a call that is quantized, or that waited in the backlog.

    Args:
        issued: It is done once the host has nothing more to do. Its value is the `Work` left on a GPU, or None.
    """

    def __init__(
        self, issued: Future[Work | None], outputs: list[torch.Tensor], after_wait: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self._issued, self._outputs, self._after_wait = issued, outputs, after_wait

    @never_traced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout and not poll(self.is_completed, timeout.total_seconds()):
            raise CommTimeoutError(f"the call did not complete in {timeout.total_seconds():g} s")
        finish(self._issued)
        if work := self._issued.result():
            work.wait()
            self._after_wait(work)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not self._issued.done():
            return False
        work = None if self._issued.exception() else self._issued.result()
        return work is None or work.is_completed()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    @never_traced
    def get_future(self) -> torch.futures.Future[Any]:
        outputs = self._outputs
        if self._issued.done() and not self._issued.exception() and (work := self._issued.result()):
            return future_of(work, lambda: outputs)
        gpus: list[Any] = [*{x.device for x in outputs if x.is_cuda}]
        ended: torch.futures.Future[None] = torch.futures.Future(devices=gpus)
        result = ended.then(lambda _: self.result())

        def run_callbacks() -> None:
            for gpu in gpus:
                torch.cuda.set_device(gpu)
            ended.set_result(None)

        if self._issued.done():
            ended.set_result(None)
        else:
            # A callback may wait for another collective, as PowerSGD's do, so it cannot run where the calls do.
            self._issued.add_done_callback(lambda _: in_background(run_callbacks))
        return result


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
