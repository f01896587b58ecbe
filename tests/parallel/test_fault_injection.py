"""An exception at any step of a call, on one rank, never leads to a wrong sum or a hang."""

import concurrent.futures
import contextlib
import functools
import itertools
import linecache
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import outcome_of

import thinreduce as tr
from thinreduce.parallel.communicator import Communicator, dispatcher_of, gather_values
from thinreduce.parallel.transport import worker as workers

# Planning and specializing hold no state, so a line that calls them stands for all of theirs.
TRACED = tuple(str(Path(tr.__file__).parent / part) for part in ("parallel", "toolchain/launcher", "toolchain/host"))
GUARDS = {Communicator._call.__code__, Communicator._run_async.__code__}
SHAPE, UNTOUCHED = (4, 64), -1.0
CALLS = {
    "warm": lambda comm, x, out: comm.all_reduce(x, out=out),
    "strided": lambda comm, x, out: comm.all_reduce(x.T, out=out.T),
    "async": lambda comm, x, out: comm.all_reduce(x.T, out=out.T, async_op=True).wait(),
    "cold": lambda comm, x, out: dispatcher_of(comm).clear_cache() or comm.all_reduce(x, out=out),
    "feedback": lambda comm, x, out: comm.all_reduce(x, out=out, feedback=tr.ErrorFeedback()),
    "all_to_all": lambda comm, x, out: comm.all_to_all(2 * x, *[[[1, 3], [3, 1]][comm.rank]] * 2, out=out),
}


class Injector:
    """Raises at one line inside a guard, or with `step=None` lists those lines."""

    def __init__(self, error=None, step=None):
        self.error, self.step, self.seen, self.has_raised = error, step, {}, False

    @contextlib.contextmanager
    def tracing(self, comm):
        def start():
            sys.settrace(self.on_call)

        worker = comm._queue._worker
        worker.submit(start).wait()
        start()
        try:
            yield
        finally:
            sys.settrace(None)
            if worker.is_open:  # A failure shuts it down.
                worker.submit(lambda: sys.settrace(None)).wait()

    def on_call(self, frame, event, arg):
        caller = frame
        while caller and caller.f_code not in GUARDS:
            caller = caller.f_back
        return self.on_line if caller and frame.f_code.co_filename.startswith(TRACED) else None

    def on_line(self, frame, event, arg):
        step = frame.f_code.co_filename, frame.f_lineno
        # These lines run no code that could raise, or are where Python leaves a block, which it does not interrupt.
        is_inert = linecache.getline(*step).strip().startswith(("try:", "with ", "is_refused = ", "is_bound = "))
        if event == "line" and not is_inert:
            self.seen[step] = None
            if step == self.step and not self.has_raised:
                self.has_raised = True
                raise self.error("injected")
        return self.on_line


def two_steps(call, transport, injector):
    """Rank 1 meets the fault in its first step and carries on, as an out-of-memory handler does."""

    def rank(comm):
        out = torch.zeros(SHAPE)
        call(comm, torch.zeros(SHAPE), out)
        comm.all_reduce(out, async_op=True).wait()
        gather_values(comm, None)
        outcomes = []
        for value in (1.0, 16.0):
            out, is_traced = torch.full(SHAPE, UNTOUCHED), comm.rank == 1 and value == 1
            try:
                with injector.tracing(comm) if is_traced else contextlib.nullcontext():
                    call(comm, torch.full(SHAPE, value), out)
                outcomes.append("right" if torch.allclose(out, torch.tensor(2 * value)) else f"wrong: {out.unique()}")
            except (tr.CommError, MemoryError, KeyboardInterrupt) as error:
                state = "NaN" if out.isnan().all() else "untouched" if (out == UNTOUCHED).all() else "partly written"
                outcomes.append(f"{type(error).__name__}, {state}")
        with contextlib.suppress(tr.CommError):
            comm.close()
        return outcomes

    config = tr.CommConfig("int8", transport=transport, timeout_s=60)
    return tr.run_ranks(rank, 2, config=config, workspace_bytes=8 << 20)


def steps_of(name, transport):
    two_steps(CALLS[name], transport, Injector())  # Whatever is done once per process is not among the steps.
    injector = Injector()
    assert two_steps(CALLS[name], transport, injector) == [["right", "right"]] * 2
    return injector.seen.keys()


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "transport", ["symmetric_memory", pytest.param("process_group", marks=pytest.mark.integration)]
)
@pytest.mark.parametrize(
    "name",
    ["warm", "strided", "async", *(pytest.param(each, marks=pytest.mark.integration) for each in ("cold", "feedback"))],
)
def test_a_fault_at_each_step(name, transport, error):
    is_whole = name in ("warm", "async")  # Of the others, only the steps that a warm call lacks.
    steps = steps_of(name, transport) - (set() if is_whole else steps_of("warm", transport))
    aborted, mismatched = "CommAbortedError, NaN", "CallMismatchError, NaN"

    def run(step):
        injector = Injector(error, step)
        peer, own = two_steps(CALLS[name], transport, injector)
        if not injector.has_raised:  # A step of a wait that was over at once this time.
            assert peer == own == ["right", "right"], step
            return None
        if own[0] == "MemoryError, untouched":
            assert (peer, own[1]) == ([mismatched] * 2, mismatched), step
            return "refused"
        # The peer's call may have been complete by then.
        assert peer[0] in ("right", aborted) and own[0] == f"{error.__name__}, NaN", (step, peer, own)
        assert peer[1] == own[1] == aborted, (step, peer, own)
        return "aborted"

    # Much of a run is a wait for the watchdog's next poll.
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        endings = {ending for ending in pool.map(run, sorted(steps)) if ending}
    assert endings
    if is_whole:
        assert endings == ({"refused", "aborted"} if error is MemoryError else {"aborted"})


@pytest.mark.integration
@pytest.mark.parametrize(
    ("transport", "error"), [("symmetric_memory", KeyboardInterrupt), ("process_group", MemoryError)]
)
def test_a_fault_at_each_step_of_an_all_to_all(transport, error):
    test_a_fault_at_each_step("all_to_all", transport, error)


def test_another_thread_cannot_take_the_place_of_a_failed_call():
    def rank(comm):
        x, outcomes = torch.ones(SHAPE), []
        if comm.rank == 0:
            return type(outcome_of(lambda: comm.all_reduce(x)))
        run, fail = comm._queue.run, comm._fail

        def run_out_of_memory(action, tensors):
            comm._queue.run = run
            raise MemoryError

        def fail_late(*arguments):
            comm._fail = fail
            with concurrent.futures.ThreadPoolExecutor(1) as other:
                outcomes.append(other.submit(outcome_of, lambda: comm.all_reduce(16 * x)).result())
            fail(*arguments)

        comm._queue.run, comm._fail = run_out_of_memory, fail_late
        assert isinstance(outcome_of(lambda: comm.all_reduce(x)), MemoryError)
        return type(outcomes[0])

    assert tr.run_ranks(rank, 2, config=tr.CommConfig("int8")) == [tr.CommAbortedError] * 2


def failing_ddp_hook(x, comm):
    bucket = SimpleNamespace(buffer=lambda: x, gradients=lambda: [x], parameters=lambda: [x])
    return tr.ddp_hook(tr.DDPState(comm, exempt=lambda parameter: int("no number")), bucket)


@pytest.mark.parametrize(
    "bad_call",
    [
        lambda x, comm: tr.all_reduce(x, comm, backward="bad"),
        lambda x, comm: tr.all_reduce(x, comm, None),
        lambda x, comm: tr.reduce_scatter([1.0], comm),
        lambda x, comm: tr.all_gather(None, comm),
        failing_ddp_hook,
    ],
)
def test_a_wrapper_that_raises_is_counted_once(bad_call):
    def rank(comm):
        x = torch.ones(SHAPE)
        # Both ranks refuse, in different ways, and then only one does.
        outcome_of(lambda: bad_call(x, comm) if comm.rank else comm.all_reduce(None))
        assert torch.allclose(comm.all_reduce(x), 2 * x)
        if comm.rank:
            assert isinstance(outcome_of(lambda: bad_call(x, comm)), TypeError | ValueError)
        return type(outcome_of(lambda: tr.all_reduce(x, comm)))

    assert tr.run_ranks(rank, 2, config=tr.CommConfig("int8")) == [tr.CallMismatchError] * 2


def test_an_interrupted_wait_returns_only_when_the_output_is_nan(monkeypatch):
    def interrupted_wait(job):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def rank(comm):
        out = torch.zeros(SHAPE)
        comm.all_reduce(out)
        if comm.rank == 0:
            work = comm.all_reduce(out, out=out, async_op=True)
            monkeypatch.setattr(workers.Job, "wait", interrupted_wait)
            with pytest.raises(KeyboardInterrupt):
                work.wait()
            assert work.is_completed() and out.isnan().all()
        gather_values(comm, None)
        comm.abort()

    tr.run_ranks(rank, 2, config=tr.CommConfig("int8"))


@pytest.mark.timeout(120)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_around_an_async_call_leaves_no_lock_held():
    """It comes at each start of a function and each return from C in turn, also inside the standard library."""
    x, interrupted = torch.ones(5000).bfloat16(), []

    def rank(comm, point):
        events = itertools.count()

        def interrupt(frame, event, _):
            if event in ("call", "c_return") and next(events) == point:
                interrupted.append(point)
                raise KeyboardInterrupt

        comm.all_reduce(x, async_op=True).wait()
        with contextlib.suppress(tr.CommError):
            try:
                sys.setprofile(None if comm.rank else interrupt)
                comm.all_reduce(x, async_op=True)
                comm.all_reduce(x)
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            assert comm.all_reduce(x).unique().item() == 2
        comm.abort()

    for point in itertools.count():
        tr.run_ranks(functools.partial(rank, point=point), 2, config=tr.CommConfig("int8", timeout_s=5))
        if point not in interrupted:
            break
    assert point > 30
