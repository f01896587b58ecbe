"""Orders a communicator's calls on a GPU, whatever their streams, and also against the replays of CUDA graphs."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .streams import current_capture, on_stream
from .threads import poll
from .work import Action, Work


class CudaQueue:
    """Each call waits for one event, and then records it again.

    The event is external, so a graph has nodes for both steps, and a replay takes its turn when it is launched. Two
    calls that overlapped, or that ranks ran in different orders, could have equal signatures and sum the wrong data.
    """

    def __init__(self, device: torch.device, abort: Action) -> None:
        self._device, self._index, self._abort = device, device.index, abort
        self._side = torch.cuda.Stream(device, priority=-1)
        self._stream = torch.cuda.current_stream(device)  # That of the latest call.
        self._captures: dict[int, torch.cuda.Stream] = {}  # The stream of each one's latest call.
        self._turn = torch.cuda.Event(external=True)
        self._turn.record(self._stream)

    def run(self, action: Callable[..., None], tensors: Sequence[torch.Tensor] = ()) -> None:
        self._wait_for_turn()
        try:
            action(*tensors)
        finally:
            self._turn.record(self._stream)

    def submit(self, action: Action, result: Any, tensors: Sequence[torch.Tensor]) -> Work:
        issuer = torch.cuda.current_stream(self._device)
        self._side.wait_stream(issuer)
        with on_stream(self._side):
            self.run(action)
        return CudaWork(issuer, self._side, result, tensors)

    def synchronize(self) -> None:
        """Waits for the calls and the replays so far, and for the current stream."""
        try:
            poll(torch.cuda.current_stream(self._device).query, math.inf)
            poll(self._turn.query, math.inf)
        except BaseException:
            self._abort()
            raise

    def is_idle_within(self, seconds: float) -> bool:
        return poll(self._turn.query, seconds)

    def drain(self) -> None:
        """Orders the current stream after the calls that are left."""
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        # Making a stream's object costs more than the rest of a call, and the stream seldom changes.
        if is_new := self._stream.cuda_stream != torch._C._cuda_getCurrentRawStream(self._index):
            self._stream = torch.cuda.current_stream(self._device)
        stream, capture = self._stream, current_capture(self._index)
        if capture in self._captures:
            # As in NCCL, only a graph's first call waits for the event. Plain edges order the others.
            if self._captures[capture] != stream:
                stream.wait_stream(self._captures[capture])
        elif is_new or capture or self._captures:  # Once there is a graph, a replay may have come between two calls.
            stream.wait_event(self._turn)
        if capture:
            self._captures[capture] = stream


class CudaWork:
    """It holds the call's tensors until the stream that issued the call has waited, and may then reuse them at once.

    Otherwise the allocator must guard them, which it does for longer: during a capture, until the end.
    """

    def __init__(
        self, issuer: torch.cuda.Stream, side: torch.cuda.Stream, result: Any, tensors: Sequence[torch.Tensor]
    ) -> None:
        self._issuer, self._side, self._result, self._done = issuer, side, result, side.record_event()
        self._leave_to_allocator = weakref.finalize(self, _record_stream, tensors, side)
        self._leave_to_allocator.atexit = False

    def wait(self) -> Any:
        stream = torch.cuda.current_stream(self._side.device)
        stream.wait_event(self._done)
        if stream == self._issuer:
            self._leave_to_allocator.detach()
        else:
            self._leave_to_allocator()
        return self._result

    def is_completed(self) -> bool:
        return self._done.query()

    def then(self, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._side.device])
        with on_stream(self._side):
            future.set_result(finish())  # It records an event there, which its waiters' streams follow.
        return future


def _record_stream(tensors: Sequence[torch.Tensor], stream: torch.cuda.Stream) -> None:
    for tensor in tensors:
        tensor.record_stream(stream)
