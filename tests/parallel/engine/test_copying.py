"""A parallelized model can be copied, averaged, pickled and saved, and a copy shares nothing with its original."""

import copy
import io
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import in_processes, outcome_of, torchrun
from tiny_models import tiny_model
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel

import thinreduce as tr

pytestmark = pytest.mark.integration
LAYERS = ["model.layers.{*}"]
TP = {"tensor_parallel_size": 2, "tp_plan": "auto"}
SP = tr.TPPlanConfig(["*.q_proj", "*.k_proj", "*.v_proj"], ["*.o_proj"], ["*_layernorm"])
FSDP = {"apply_modules": LAYERS, "num_to_backward_prefetch": 1, "ignored_modules": ["model.norm"]}
EP = {"expert_parallel_size": 2, "ep_plan": {"apply_modules": ["*.experts"]}}
CASES = {
    "tp": TP | {"recompute": True, "recompute_plan": LAYERS, "quantization_plan": {"quant_recipe": "mxfp8"}},
    "sp": TP | {"tp_plan": SP, "comm_plan": {"activations": "int8"}},
    "dp": {},
    "cp": {"context_parallel_size": 2},
    "ep": EP,
    "fsdp": {
        "fully_shard_parallel_size": 2,
        "fsdp_plan": FSDP | {"param_dtype": "bf16"},
        "comm_plan": {"parameters": "int8", "exempt": ["*.gate"]},
    },
    "tp under fsdp": TP | {"fsdp_plan": FSDP},
}
TOKENS = torch.arange(32).view(4, 8)


def build():
    return tiny_model("qwen3_moe", num_hidden_layers=2, tie_word_embeddings=True)


def parallelized(settings):
    return tr.parallelize(build(), tr.ParallelEngineConfig(**settings), device="cpu")


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unpickled(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def step(model):
    """The logits, and then all the weights after one update."""
    state = tr.parallel_state(model)
    own = TOKENS.chunk(state.data_size)[state.data_rank]
    (result := model(own, labels=own)).loss.backward()
    (optimizer := torch.optim.SGD(state.parameter_groups(), lr=0.5)).step()
    optimizer.zero_grad()
    return [result.logits.detach(), *weights_of(model).values()]


def weights_of(model):
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).clone() for name, x in model.state_dict().items()}


def are_equal(found, expected):
    return len(found) == len(expected) and all(map(torch.equal, found, expected))


def check_copies(model):
    step(model)
    with torch.no_grad():
        model(TOKENS)  # It leaves FSDP's root gathered.
    copies, average = [copy.deepcopy(model), unpickled(pickled(model))], AveragedModel(model)
    copies.append(copy.deepcopy(copies[0]))
    average.update_parameters(model)
    before, expected = weights_of(model), step(model)
    for each in copies:
        assert are_equal(step(each), expected)
    assert are_equal(list(weights_of(model).values()), expected[1:])

    with torch.no_grad():
        average(TOKENS)
        model(TOKENS)
    average.update_parameters(model)
    for (name, mean), after in zip(weights_of(average.module).items(), expected[1:], strict=True):
        torch.testing.assert_close(mean, (before[name] + after) / 2)


def check_copies_leave_gradients_behind(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    grads = [each.grad for each in model.parameters()]
    for copied in (AveragedModel(model), copy.deepcopy(model.model.layers[0])):
        assert all(each.grad is None for each in copied.parameters())
    assert all(grad is not None and each.grad is grad for each, grad in zip(model.parameters(), grads, strict=True))


def check_only_a_copied_model_reshards_after_an_evaluation():
    def are_sharded(model):
        with torch.no_grad():
            model(TOKENS)
        return {isinstance(each, DTensor) for each in model.parameters()}

    plan = {"apply_modules": {LAYERS[0]: {"reshard_after_forward": False}}}
    pickled(model := parallelized({"fully_shard_parallel_size": 2, "fsdp_plan": plan}))
    assert are_sharded(model) == {False}
    assert are_sharded(copy.deepcopy(model)) == are_sharded(model) == {True}


def check_saving(model, folder):
    model.save_pretrained(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), weights_of(model), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_copies_train_like_the_original_and_apart_from_it(tmp_path):
    def rank(_):
        warnings.simplefilter("ignore")
        for name, settings in CASES.items():
            try:
                check_copies(model := parallelized(settings))
                check_saving(model, tmp_path / name)
                check_copies_leave_gradients_behind(model)
            except Exception as error:
                error.add_note(f"under {name}")
                raise
        check_only_a_copied_model_reshards_after_an_evaluation()
        (tmp_path / "file").touch()
        return [repr(outcome_of(lambda: each(model))) for each in (copy.copy, save_below_a_file)]  # noqa: B023

    def save_below_a_file(model):
        model.save_pretrained(tmp_path / "file" / "model")

    shallow, unsaved = in_processes(rank, 2)[1]
    assert "use copy.deepcopy" in shallow and "rank 0 could not save the model" in unsaved


def test_a_pickle_loads_in_new_processes_that_made_the_same_meshes():
    settings = EP | {"context_parallel_size": 2, "fully_shard_parallel_size": 2, "comm_plan": {"experts": "int8"}}

    def save(_):
        step(model := parallelized(settings))
        return pickled(model), pickled(step(model))

    def load(rank):
        parallelized(settings)
        model, expected = map(unpickled, saved[rank])
        return are_equal(step(model), expected)

    saved = in_processes(save, 2)
    assert in_processes(load, 2) == [True, True]


def test_one_rank_alone_can_save_weights_that_are_already_whole(tmp_path):
    def rank(rank):
        weights = weights_of(model := parallelized(TP))
        if rank == 0:
            model.save_pretrained(tmp_path, state_dict=weights)
        dist.barrier()

    in_processes(rank, 2)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), build().state_dict(), rtol=0, atol=0)


def test_the_manuals_run_resumes_with_the_same_bits(tmp_path):
    page = Path(tr.__file__).with_name("docs") / "engine.md"
    script = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "dcp.load" in script and "assert " in script
    (tmp_path / "manual.py").write_text(script)
    torchrun(2, "manual.py", cwd=tmp_path)
