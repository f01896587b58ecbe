"""Under TP 2, a causal language model of transformers gives the whole model's results, or is refused unchanged.

A plain run takes a seeded sample. `--exhaustive` takes them all, and with `-s` it prints what became of each.
"""

import copy
import random
import warnings
from collections import Counter

import pytest
import torch
import transformers
from helpers import in_processes, outcome_of
from tiny_models import MODEL_TYPES, VOCABULARY, tiny_model
from torch import nn
from torch.distributed.tensor import DTensor

import thinreduce as tr

# These must keep their activations split, in attention and in any dense MLP, under each plan.
MAINSTREAM = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "granite", "mixtral", "qwen3_moe"]
ROW_NAMES = ("o_proj", "out_proj", "down_proj", "fc2", "dense_4h_to_h", "c_proj", "fc_out", "w2", "wo", "o", "out_lin")
ROW_NAMES += ("output.dense", "attn.dense", "attention.dense", "lin2", "output_linear")
MODELS_PER_PAIR = 12


def plans_for(model):
    """Its own, and what a careless user would write: every linear layer of the blocks, and then their norms too."""
    stacks = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.ModuleList)]
    blocks = {f"{name}.{key}": block for name, stack in stacks for key, block in stack.named_children()}
    inner = {name: each for key, block in blocks.items() for name, each in block.named_modules(prefix=key)}
    linears = [name for name, each in inner.items() if isinstance(each, nn.Linear) and min(each.weight.shape) >= 16]
    rows = [name for name in linears if name.endswith(tuple(f".{each}" for each in ROW_NAMES))]
    columns = [name for name in linears if name not in rows]
    norms = [name for name, each in inner.items() if "Norm" in type(each).__name__]
    norms = [name for name in norms if name.rpartition(".")[0] in blocks]
    return {"auto": "auto", "named": tr.TPPlanConfig(columns, rows), "sequence": tr.TPPlanConfig(columns, rows, norms)}


def results_of(model, generates):
    """By name: logits with and without padding, every gradient, and the logits of two steps with a cache."""
    generator = torch.Generator().manual_seed(1)
    tokens, mask = torch.randint(3, VOCABULARY, (4, 10), generator=generator), torch.ones(4, 10).long()
    mask[0, 7:] = 0
    logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
    logits.backward(torch.randn(logits.shape, generator=generator))
    results = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    with torch.no_grad():
        results |= {"padded logits": logits, "logits": model(input_ids=tokens, use_cache=False).logits}
    if generates:
        settings = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        results["generated logits"] = torch.stack(model.generate(input_ids=tokens, **settings).logits)
    return {name: each.detach() for name, each in results.items()}


def distance(found, expected):
    """Each rank compares its own shard, which saves a collective for each parameter."""
    if isinstance(found, DTensor):
        (placement,), mesh = found.placements, found.device_mesh
        if placement.is_shard():
            return (found.to_local() - expected.chunk(2, placement.dim)[mesh.get_local_rank()]).norm()
        found = found.full_tensor()
    return (found - expected).norm()


def faults_in(found, expected):
    # A gradient that is zero but for rounding, as that of the keys' bias is, has no relative error.
    floor = 1e-3 * max(each.norm() for name, each in expected.items() if "logits" not in name)
    for name, each in found.items():
        scale = expected[name].norm() + (0 if "logits" in name else floor)
        if not (error := distance(each, expected[name]) / scale) < (1e-4 if "logits" in name else 1e-3):
            yield f"{name} is off by {error:.2g}"
    yield from (f"{name} is missing" for name in expected.keys() - found.keys() - {"generated logits"})


def fingerprint(model):
    modules = [
        (type(each), sorted(vars(each)), len(each._forward_hooks), len(each._forward_pre_hooks))
        for each in model.modules()
    ]
    return modules, [(id(each), each.sum().item()) for each in model.parameters()], model.config.to_dict()


def verdict_on(model, plan, expected):
    before = fingerprint(model)
    try:
        state = tr.parallel_state(
            tr.parallelize(model, tr.ParallelEngineConfig(tensor_parallel_size=2, tp_plan=plan), device="cpu")
        )
    except ValueError as error:
        return ("refused", str(error)) if fingerprint(model) == before else ("WRONG", "refused after a change")
    done = {text for texts in state.actions.values() for text in texts}
    splits_sequence = "sequence-parallel over tp" in done
    found = outcome_of(lambda: results_of(model, "generated logits" in expected and not splits_sequence))
    if faults := [repr(found)] if isinstance(found, Exception) else list(faults_in(found, expected)):
        return "WRONG", "; ".join(faults[:3])
    if getattr(plan, "sequence_parallel", None) and not splits_sequence:
        return "right", "keeps the sequence whole"
    if "computes on whole activations" in done:
        return "right", "gathers in some modules"
    return "right", "stays split" if "column-wise over tp" in done else "has no pair of layers"


def verdicts_on(model_type):
    try:
        whole = tiny_model(model_type)
        expected = outcome_of(lambda: results_of(copy.deepcopy(whole), True))
        if isinstance(expected, Exception):
            expected = results_of(copy.deepcopy(whole), False)
    except Exception as error:
        return {"any": ("does not build", " ".join(repr(error).split())[:200])}
    return {name: verdict_on(copy.deepcopy(whole), plan, expected) for name, plan in plans_for(whole).items()}


def on_two_ranks(model_types):
    def rank(_):
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity_error()
        return {(each, plan): verdict for each in model_types for plan, verdict in verdicts_on(each).items()}

    first, second = in_processes(rank, 2, timeout_s=40 * len(model_types))
    return first | {key: verdict for key, verdict in second.items() if verdict[0] == "WRONG"}


@pytest.mark.integration
@pytest.mark.timeout(3600)
def test_each_model_is_right_or_refused(request):
    chosen = ["qwen3", "opt", *random.Random(0).sample(MODEL_TYPES, 2)]
    if request.config.option.exhaustive:
        chosen = MODEL_TYPES
    verdicts = {}
    for start in range(0, len(chosen), MODELS_PER_PAIR):
        for key, verdict in on_two_ranks(chosen[start : start + MODELS_PER_PAIR]).items():
            verdicts[key] = verdict
            print(*key, *verdict, sep=" | ", flush=True)
    counts = Counter((plan, kind, how if kind == "right" else "") for (_, plan), (kind, how) in verdicts.items())
    for key, count in sorted(counts.items()):
        print(*key, count, sep=" | ")

    assert not {key: how for key, (kind, how) in verdicts.items() if kind == "WRONG"}
    assert not {
        key: each for key, each in verdicts.items() if key[0] in MAINSTREAM and each != ("right", "stays split")
    }
    assert counts["any", "does not build", ""] <= len(chosen) // 10
