"""Each fault of stream order must fail the test that is meant to catch it. Otherwise its passing would show nothing."""

import sys
from pathlib import Path

import pytest
import torch
from rank_processes import body_at, run_processes

from thinreduce.parallel.transport import cuda_queue

TESTS = Path(__file__).parent.parent / "parallel"
QUEUE, TWO_PROCESSES = str(TESTS / "transport" / "test_cuda_queue.py"), str(TESTS / "test_two_processes.py")
WRONG_SUM, ORDER = "elements differ", "test_calls_on_two_streams_keep_the_hosts_order"


def leave_out(owner, name, caller, when=lambda: True):
    """That method does nothing when `caller` calls it."""
    method = getattr(owner, name)

    def planted(*args):
        if not (sys._getframe(1).f_code.co_name == caller and when()):
            method(*args)

    setattr(owner, name, planted)


def make_events_internal():
    event = torch.cuda.Event
    torch.cuda.Event = lambda *args, external=False, **kwargs: event(*args, **kwargs)


def hold_no_tensors():
    init = cuda_queue.CudaWork.__init__
    cuda_queue.CudaWork.__init__ = lambda *args: init(*args[:-1], ())


# Each fault's planting, the test's file, name and arguments, and the symptom.
FAULTS = {
    "no wait for the caller's stream": (
        lambda: leave_out(torch.cuda.Stream, "wait_stream", "submit"),
        (QUEUE, "test_an_async_call_follows_the_callers_stream", {}),
        WRONG_SUM,
    ),
    "a wait that does not wait": (
        lambda: leave_out(torch.cuda.Stream, "wait_event", "wait"),
        (QUEUE, "test_wait_holds_the_stream_and_not_the_host", {}),
        WRONG_SUM,
    ),
    "no order between two streams": (
        lambda: leave_out(torch.cuda.Stream, "wait_event", "_wait_for_turn"),
        (QUEUE, ORDER, {"kinds": "eager eager"}),
        WRONG_SUM,
    ),
    "a replay that does not take its turn": (
        lambda: leave_out(torch.cuda.Stream, "wait_event", "_wait_for_turn", torch.cuda.is_current_stream_capturing),
        (QUEUE, ORDER, {"kinds": "eager replay"}),
        WRONG_SUM,
    ),
    "no order between a graph's branches": (
        lambda: leave_out(torch.cuda.Stream, "wait_stream", "_wait_for_turn"),
        (QUEUE, "test_graphs_keep_the_order_of_their_own_branches", {}),
        WRONG_SUM,
    ),
    "a capture that waits on outside work": (
        make_events_internal,
        (QUEUE, ORDER, {"kinds": "replay eager"}),
        "a capture waits for outside work",
    ),
    "a buffer freed too early in the queue": (
        hold_no_tensors,
        (QUEUE, "test_an_async_calls_input_is_not_reused_too_early", {"fate": "kept"}),
        WRONG_SUM,
    ),
    "a buffer freed too early in the engine": (
        lambda: leave_out(torch.Tensor, "record_stream", "hook"),
        (TWO_PROCESSES, "run_case", {"case": "engine_dp", "device_type": "cuda"}),
        "in assert_gradients",
    ),
}


def run_with(fault):
    plant, (file, name, arguments), _ = FAULTS[fault]
    plant()
    body_at(file, name)(**arguments)


@pytest.mark.gpus(2)
@pytest.mark.processes
@pytest.mark.stand_in
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_its_test(fault):
    outcomes = run_processes(run_with, {"fault": fault}, 2, environment={"STAND_IN_LINKS": "nvlink"})
    assert any(status and FAULTS[fault][2] in output for status, output in outcomes), outcomes
