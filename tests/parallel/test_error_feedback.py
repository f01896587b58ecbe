"""Loading a state that is not what was saved, and what a failed call or a loss scaler does to the residuals."""

import copy
import pickle
import time

import pytest
import torch
from helpers import RELEASED_FILES, assert_same_bits, outcome_of, random_inputs

import thinreduce as tr

INT8 = tr.CommConfig("int8")
INPUTS = random_inputs(2, 1000)


def state_after_a_call(comm):
    comm.all_reduce(INPUTS[comm.rank], feedback=(feedback := tr.ErrorFeedback()))
    return feedback.state_dict()


def result_from(states):
    def rank(comm):
        (feedback := tr.ErrorFeedback()).load_state_dict(states[comm.rank])
        return comm.all_reduce(INPUTS[comm.rank], feedback=feedback)

    return tr.run_ranks(rank, 2, config=INT8)[0]


def with_residuals(state, change):
    return state | {"residuals": {name: change(each) for name, each in state["residuals"].items()}}


@pytest.fixture(scope="module")
def states():
    return tr.run_ranks(state_after_a_call, 2, config=INT8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_checkpoint_that_was_cast_loads_with_its_rounded_values(states, dtype):
    cast = [with_residuals(state, lambda each: each.to(dtype)) for state in states]
    assert_same_bits(result_from(cast), result_from([with_residuals(state, torch.Tensor.float) for state in cast]))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda state: with_residuals(state, lambda each: each[:-1]),
        lambda state: with_residuals(state, lambda each: each[None]),
        lambda state: with_residuals(state, lambda each: each.int()),
        lambda state: with_residuals(state, lambda each: each / 0),
        lambda state: with_residuals(state, lambda each: each.to("meta")),
        lambda state: with_residuals(state, lambda each: each.tolist()),
        lambda state: state | {"residuals": {}},
        lambda state: state | {"residuals": None},
        lambda state: state | {"layout": {}},
        lambda state: state | {"layout": state["layout"] | {"tile": 0}},
        lambda state: state | {"layout": state["layout"] | {"numel": "1000"}},
        lambda state: state | {"layout": state["layout"] | {"rank": 2}},
        lambda state: state | {"format_version": "1"},
    ],
)
def test_a_corrupt_state_raises_and_changes_nothing(states, corrupt):
    (feedback := tr.ErrorFeedback()).load_state_dict(states[0])
    with pytest.raises(ValueError, match="corrupt"):
        feedback.load_state_dict(corrupt(states[1]))
    torch.testing.assert_close(feedback.state_dict(), states[0], rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_gives_the_second_call_of_its_series(version):
    inputs, stored = (
        [torch.arange(300.0) / (rank + 7) for rank in range(2)],
        torch.load(RELEASED_FILES / f"feedback_v{version}.pt"),
    )

    def rank(comm):
        (feedback := tr.ErrorFeedback()).load_state_dict(stored[comm.rank])
        return comm.all_reduce(inputs[comm.rank], feedback=feedback)

    residuals = {}
    _, second = (tr.reference_all_reduce(inputs, INT8, residuals=residuals) for _ in range(2))
    assert stored[0]["format_version"] == version
    assert_same_bits(tr.run_ranks(rank, 2, config=INT8)[0], second)


def test_a_checkpoint_resumes_under_another_plan(states):
    def rank(comm):
        (feedback := tr.ErrorFeedback()).load_state_dict(states[comm.rank])
        config = tr.CommConfig("int8", chunk_bytes=2048)
        assert comm.explain(INPUTS[0], config).shards != comm.explain(INPUTS[0]).shards
        return comm.all_reduce(INPUTS[comm.rank], config=config, feedback=pickle.loads(pickle.dumps(feedback)))

    assert_same_bits(tr.run_ranks(rank, 2, config=INT8)[0], result_from(states))


def test_after_a_reset_it_takes_another_length():
    def rank(comm):
        feedback, results = tr.ErrorFeedback(), []
        for length in (1000, 300, 1000):
            results += [comm.all_reduce(INPUTS[comm.rank][:length], feedback=feedback) for _ in range(2)]
            feedback.reset()
        return results

    found, residuals = tr.run_ranks(rank, 2, config=INT8)[0], {}
    short = [tr.reference_all_reduce([x[:300] for x in INPUTS], INT8, residuals=residuals) for _ in range(2)]
    assert_same_bits(torch.cat(found[2:]), torch.cat([*short, *found[:2]]))


def test_a_reset_waits_for_an_async_call_and_unties_the_state():
    def rank(comm):
        feedback, x = tr.ErrorFeedback(), INPUTS[comm.rank]
        comm.all_reduce(x, feedback=feedback)
        time.sleep(0.2 * comm.rank)  # Rank 0's call is still waiting when it resets.
        work = comm.all_reduce(x, feedback=feedback, async_op=True)
        feedback.reset()
        assert feedback.state_dict() == tr.ErrorFeedback().state_dict()
        return work.wait(), comm.all_reduce(x, feedback=feedback)

    (second, fresh), residuals = tr.run_ranks(rank, 2, config=INT8)[0], {}
    assert_same_bits(fresh, tr.reference_all_reduce(INPUTS, INT8, residuals=residuals))
    assert_same_bits(second, tr.reference_all_reduce(INPUTS, INT8, residuals=residuals))


def test_it_works_outside_inference_mode_after_a_first_call_inside(states):
    def rank(comm):
        feedback, x = tr.ErrorFeedback(), INPUTS[comm.rank]
        with torch.inference_mode():
            comm.all_reduce(x, feedback=feedback)
        return comm.all_reduce(x, feedback=feedback, async_op=True).wait()

    assert_same_bits(tr.run_ranks(rank, 2, config=INT8)[0], result_from(states))


@pytest.mark.parametrize(
    "transport", ["symmetric_memory", pytest.param("process_group", marks=pytest.mark.integration)]
)
def test_a_failed_call_leaves_the_residuals_as_they_were(transport):
    config = tr.CommConfig("int8", transport=transport)
    states = tr.run_ranks(state_after_a_call, 2, config=config)

    def rank(comm):
        (feedback := tr.ErrorFeedback()).load_state_dict(states[comm.rank])
        error = outcome_of(lambda: comm.all_reduce(INPUTS[comm.rank], ("sum", "avg")[comm.rank], feedback=feedback))
        assert isinstance(error, tr.CallMismatchError)
        return feedback.state_dict()

    torch.testing.assert_close(tr.run_ranks(rank, 2, config=config), states, rtol=0, atol=0)


def test_a_reset_or_a_skipped_step_leaves_no_residual():
    """The overflow is in another tensor, which this feedback never sees."""

    def rank(comm):
        x, scaler, other = INPUTS[comm.rank].float(), torch.amp.GradScaler("cpu"), torch.zeros(1, requires_grad=True)
        by_hand, by_scaler = tr.ErrorFeedback(), tr.ErrorFeedback(scaler=scaler)
        for feedback in (by_hand, by_scaler):
            comm.all_reduce(x * 1e6, feedback=feedback)
        other.grad = torch.tensor([torch.inf])
        scaler.step(torch.optim.SGD([other]))
        scaler.update()
        by_hand.reset()
        assert not any(each.any() for each in by_scaler.state_dict()["residuals"].values())
        return [
            torch.stack([comm.all_reduce(x, feedback=feedback) for _ in range(2)])
            for feedback in (by_hand, by_scaler, tr.ErrorFeedback())
        ]

    by_hand, by_scaler, fresh = tr.run_ranks(rank, 2, config=INT8)[0]
    assert_same_bits(by_hand, fresh)
    assert_same_bits(by_scaler, fresh)


def test_residuals_grow_with_the_scale_also_in_a_copy_and_a_checkpoint(states):
    def rank(comm):
        x, scaler = INPUTS[comm.rank], torch.amp.GradScaler("cpu", init_scale=1.0)
        feedback, resumed = tr.ErrorFeedback(scaler=scaler), tr.ErrorFeedback(scaler=scaler)
        comm.all_reduce(x, feedback=feedback)
        scaler.update(64.0)
        resumed.load_state_dict(feedback.state_dict())
        return [comm.all_reduce(x * 64, feedback=each) for each in (copy.deepcopy(feedback), feedback, resumed)]

    expected = result_from(states) * 64
    for result in tr.run_ranks(rank, 2, config=INT8)[0]:
        assert_same_bits(result, expected)
