"""Under each kind of parallelism, small Hugging Face models have the loss and the gradients of a single process."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import in_processes, outcome_of
from torch.distributed.tensor import DTensor

import thinreduce as tr
from thinreduce.parallel.engine.parallelize import plan_model

LAYERS, EXPERTS = ["model.layers.{*}"], ["model.layers.{*}.mlp.experts"]
ATTENTION = {"colwise_parallel": ["*.q_proj", "*.k_proj", "*.v_proj"], "rowwise_parallel": ["*.o_proj"]}
WITH_MLP = {"colwise_parallel": [f"*.{name}_proj" for name in ("q", "k", "v", "gate", "up")]}
WITH_MLP["rowwise_parallel"] = ["*.o_proj", "*.down_proj"]
NORMS = {"sequence_parallel": ["*.input_layernorm", "*.post_attention_layernorm", "model.norm"]}
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "initializer_range": 0.1}
MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = {
    "llama": (transformers.LlamaForCausalLM, {"attention_bias": True, "mlp_bias": True}),
    "tied": (transformers.LlamaForCausalLM, {"tie_word_embeddings": True, "num_key_value_heads": 2}),
    "fused": (transformers.Phi3ForCausalLM, {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}),
    "learnt activation": (transformers.ApertusForCausalLM, {}),
    "scaled by position": (transformers.Ministral3ForCausalLM, {}),
    "classifier": (transformers.LlamaForSequenceClassification, {}),
    "moe": (transformers.Qwen3MoeForCausalLM, MOE),
    "gpt-oss": (
        transformers.GptOssForCausalLM,
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3},
    ),
}


def make(kind, **changes):
    torch.manual_seed(0)
    model_class, settings = KINDS[kind]
    model = model_class(model_class.config_class(**SIZES | settings | changes))
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "norm.weight")):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def fsdp(size, **plan):
    modules = [*LAYERS, "model.embed_tokens", "lm_head"]
    return {"fully_shard_parallel_size": size, "fsdp_plan": {"apply_modules": modules, **plan}}


def tp(size, kind="llama", **plan):
    return {"tensor_parallel_size": size, "tp_plan": (ATTENTION if kind == "moe" else WITH_MLP) | plan}


def ep(size, shards=1, dispatcher="eager"):
    plan = {"apply_modules": EXPERTS, "dispatcher": dispatcher}
    return {"expert_parallel_size": size, "expert_fully_shard_parallel_size": shards, "ep_plan": plan}


def cp(size):
    return {"context_parallel_size": size}


LOSSY = {"gradients": "int8", "parameters": "int8"}
RECOMPUTE = {"recompute": True, "recompute_plan": LAYERS}
VOCABULARY = {name: [*WITH_MLP[name], more] for name, more in zip(WITH_MLP, ("lm_head", "*embed_tokens"), strict=True)}
CASES = {
    "llama": {
        "dp": {},
        "fsdp": fsdp(4, num_to_forward_prefetch=2, num_to_backward_prefetch=1, ignored_modules=["*.mlp.up_proj"]),
        "dp and fsdp": fsdp(2) | RECOMPUTE,
        "tp": tp(4, **VOCABULARY),
        "tp and sp": tp(4, **NORMS) | RECOMPUTE,
        "dp and tp": tp(2),
        "cp": cp(4),
        "fsdp and tp": fsdp(2) | tp(2),
        "fsdp, tp and sp": fsdp(2, ignored_modules=["model.norm", "*.o_proj"]) | tp(2, **NORMS),
        "fsdp and cp": fsdp(4) | cp(2) | RECOMPUTE,
        "fsdp, cp, tp and sp": fsdp(2) | cp(2) | tp(2, **NORMS),
    },
    "tied": {"fsdp": fsdp(4), "cp over more ranks than key heads": fsdp(4) | cp(4)},
    "learnt activation": {"fsdp and tp": fsdp(2) | {"tensor_parallel_size": 2, "tp_plan": "auto"}},
    "fused": {"tp": tp(4, colwise_parallel=["*.qkv_proj", "*.gate_up_proj"], **NORMS)},
    "moe": {
        "dp": {},
        "fsdp": fsdp(4),
        "tp": tp(4, "moe"),
        "tp and sp": tp(4, "moe", **NORMS),
        "cp": cp(4),
        "ep": ep(4),
        "ep fused": ep(4, dispatcher="fused"),
        "ep mc2": ep(2, dispatcher="mc2"),
        "expert fsdp": ep(1, 4),
        "fsdp and tp": fsdp(2) | tp(2, "moe"),
        "fsdp and cp": fsdp(4) | cp(2),
        "fsdp and ep": fsdp(4) | ep(2, 2) | RECOMPUTE,
        "fsdp, tp and ep": fsdp(2) | tp(2, "moe", **NORMS) | ep(4, dispatcher="mc2") | RECOMPUTE,
    },
    "gpt-oss": {"fsdp, cp and ep": fsdp(4) | cp(2) | ep(2, 2) | RECOMPUTE},
}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def errors_of(kind, settings, batch=None):
    """The relative errors of the loss, of the worst gradient and of their norm, on the second of two steps."""
    reference, model = make(kind), make(kind)
    if dist.get_rank():
        model.model.norm.weight.data.zero_()  # Rank 0's weights must win.
    state = tr.parallel_state(tr.parallelize(model, tr.ParallelEngineConfig(**settings), device="cpu"))
    tokens = torch.randint(64, (4, 32), generator=torch.Generator().manual_seed(1))
    batch = batch or {"input_ids": tokens, "labels": tokens}
    optimizers = [
        torch.optim.SGD(each, lr=0.1, foreach=True) for each in (reference.parameters(), state.parameter_groups())
    ]
    for _ in range(2):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        expected = reference(**batch, use_cache=False).loss
        loss = model(**{key: each.chunk(state.data_size)[state.data_rank] for key, each in batch.items()}).loss
        (expected + loss).backward()
    dist.all_reduce(loss := loss.detach().clone())
    norms = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5), state.clip_grad_norm_(0.5)
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    worst = max((whole(ours.grad) - theirs.grad).norm() / (theirs.grad.norm() + 1e-3) for ours, theirs in pairs)
    state.close()
    return abs(loss / dist.get_world_size() / expected - 1).item(), worst.item(), abs(norms[1] / norms[0] - 1).item()


def on_four(cases):
    """One set of processes runs them all, since starting is most of the cost."""

    def rank(_):
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*(emulated|view tensor)")
        return {name: errors_of(*case) for name, case in cases.items()}

    return in_processes(rank, 4, timeout_s=220)[-1]


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.integration
def test_loss_and_gradients_match_a_single_process(kind):
    errors = on_four({name: (kind, settings) for name, settings in CASES[kind].items()})
    assert not {name: each for name, each in errors.items() if not max(each) < 2e-5}


def all_gathering_dispatcher(group, module, tokens, choices, weights):
    """Every rank applies its own experts to everyone's tokens."""
    gather = torch.distributed.nn.functional.all_gather
    tokens, weights = (torch.cat(gather(each, group)) for each in (tokens, weights))
    dist.all_gather(everyones := [torch.empty_like(choices) for _ in range(group.size())], choices.contiguous(), group)
    own = torch.cat(everyones) - group.rank() * module.num_experts
    elsewhere = (own < 0) | (own >= module.num_experts)
    partial = type(module).forward(module, tokens, own.masked_fill(elsewhere, 0), weights.masked_fill(elsewhere, 0))
    return torch.distributed.nn.functional.all_reduce(partial, group=group).chunk(group.size())[group.rank()]


@pytest.mark.integration
def test_padding_packing_idle_experts_and_a_dispatcher_of_ones_own():
    import torch.distributed.nn.functional

    tokens, positions = torch.randint(64, (4, 16)), torch.arange(16).expand(4, -1)
    padded = {"input_ids": tokens, "attention_mask": positions >= 5, "labels": tokens.masked_fill(positions < 6, -100)}
    packed = {"input_ids": tokens, "position_ids": positions % 7, "labels": tokens}
    one_token = {"input_ids": torch.ones(4, 2).long(), "labels": torch.ones(4, 2).long()}
    cases = {
        "padding": ("llama", cp(4), padded),
        "packing": ("llama", cp(2) | {"cp_plan": {"is_pack": True}}, packed),
        "idle experts": ("moe", ep(4), one_token),
        "idle experts, overlapped": ("moe", ep(4, dispatcher="mc2"), one_token),
        "all exempt": ("llama", fsdp(2, ignored_modules=["lm_head"]) | {"comm_plan": LOSSY | {"exempt": ["*"]}}),
        "own dispatcher": ("moe", ep(4, dispatcher=all_gathering_dispatcher)),
    }
    assert not {name: each for name, each in on_four(cases).items() if not max(each) < 1e-4}


@pytest.mark.integration
def test_each_lossy_setting_takes_effect_and_stays_close():
    mxfp8 = {"quantization_plan": {"quant_recipe": "mxfp8", "quant_format": "HYBRID"}}
    cases = {
        "activations": ("llama", tp(4) | {"comm_plan": {"activations": "int8"}}),
        "activations with sp": ("llama", fsdp(2) | tp(2, **NORMS) | {"comm_plan": {"activations": "int8"}}),
        "gradients of replicas": ("llama", {"comm_plan": {"gradients": "int8"}}),
        "gradients of shards": ("llama", fsdp(4) | {"comm_plan": {"gradients": "int8"}}),
        "parameters": ("llama", fsdp(2) | {"comm_plan": {"parameters": "int8", "gradients": "int8"}}),
        "experts": ("moe", ep(4) | {"comm_plan": {"experts": "int8"}}),
        "experts, overlapped": ("moe", ep(2, dispatcher="mc2") | {"comm_plan": {"experts": "int8"}} | RECOMPUTE),
        "context": ("llama", cp(4) | {"comm_plan": {"context": "int8"}}),
        "experts' gradients": ("moe", ep(2) | {"comm_plan": {"gradients": "int8"}}),
        "bf16": ("llama", fsdp(4, param_dtype="bf16", reduce_dtype="fp32", ignored_modules=["lm_head"])),
        "mxfp8": ("llama", fsdp(2) | mxfp8),
        "mxfp8 with tp": ("llama", tp(2, **NORMS) | mxfp8),
    }
    errors = on_four(cases)
    # A lost or doubled term would give an error of a half or more. E5M2 keeps 3 bits, and the others about 8.
    assert not {name: each for name, each in errors.items() if not 1e-4 < each[1] < (0.4 if "mxfp8" in name else 0.2)}


def test_it_prints_what_it_did_and_the_settings_show_in_the_model():
    settings = fsdp(2, param_dtype="bf16", output_dtype="fp16", num_to_forward_prefetch=1) | RECOMPUTE

    def rank(_):
        model, calls = (
            tr.parallelize(make("llama"), tr.ParallelEngineConfig(**settings), device="cpu", verbose=True),
            [],
        )
        model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: calls.append(str(args[0].dtype)))
        logits = model(torch.ones(1, 4).long()).logits
        logits.float().sum().backward()
        ahead = model.model.layers[0]._get_fsdp_state()._states_to_forward_prefetch
        assert ahead == [model.model.layers[1]._get_fsdp_state()]
        return calls, str(logits.dtype), repr(tr.parallel_state(model))

    calls, dtype, text = in_processes(rank, 2)[0]
    assert calls == ["torch.bfloat16"] * 2 and dtype == "torch.float16"
    assert (
        text.startswith("dp 1 x fsdp 2 x tp 1\n")
        and "model.layers.{*} (2): recomputed; sharded over fsdp, comp" in text
    )


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", tp(2, colwise_parallel=["*.q_porj"]), "tp_plan.colwise_parallel: the pattern '*.q_porj' matches no"),
        ("llama", fsdp(4, ignored_modules=["norm"]), "fsdp_plan.ignored_modules: the pattern"),
        ("llama", fsdp(4, apply_modules=["model.layers"]), "fsdp_plan.apply_modules: model.layers is a container"),
        ("llama", RECOMPUTE | {"recompute_plan": ["layers.{*}"]}, "recompute_plan: the pattern"),
        ("llama", {"recompute": True}, "recompute_plan"),
        ("llama", ep(2), "ep_plan.apply_modules: the pattern"),
        ("llama", fsdp(3), "fully_shard_parallel_size=3 x tensor_parallel_size=1 does not fit a world of 16"),
        ("llama", fsdp(4) | {"data_parallel_size": 2}, "data_parallel_size=2 x"),
        ("moe", ep(3), "expert_parallel_size=3 does not fit"),
        ("moe", ep(16), "expert_parallel_size=16 does not divide the 8 experts"),
        ("moe", ep(2) | {"ep_plan": {"apply_modules": ["*.mlp"]}}, "stacked along dim 0"),
        ("llama", tp(8), "tensor_parallel_size=8 does not divide the 4 heads of model.layers.0.self_attn.k_proj"),
        ("llama", {"tensor_parallel_size": 2}, "needs a tp_plan"),
        ("llama", tp(2, colwise_parallel=["*_proj"]), "more than one"),
        ("llama", tp(2, colwise_parallel=["*.mlp"]), "not an nn.Linear"),
        ("tied", tp(2, **VOCABULARY), "shares its weight"),
        (
            "llama",
            fsdp(4) | {"comm_plan": {"gradients": "int8", "exempt": ["*.nrom"]}},
            "comm_plan.exempt: the pattern",
        ),
        ("llama", cp(16), "context_parallel_size=16 does not divide the 8 heads"),
        ("llama", cp(8) | tp(2), "context_parallel_size=8 does not divide the 4 heads"),
        ("scaled by position", cp(2), "cannot run Ministral3ForCausalLM: its code fails on a part of the sequence"),
        ("classifier", cp(2), "needs a language-model head"),
        ("llama", cp(3), "context_parallel_size=3"),
        (
            "llama",
            {"quantization_plan": {"quant_recipe": "mxfp8", "quant_apply_modules": ["*norm"]}},
            "quant_apply_modules",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(kind, settings, message):
    with pytest.raises(ValueError) as caught:
        plan_model(make(kind), tr.ParallelEngineConfig(**settings), 16, "cpu")
    assert message in str(caught.value)


def test_a_refusal_reaches_every_rank_and_leaves_the_model_as_it_was():
    def rank(rank):
        model = make("llama")
        before, late = copy.deepcopy(model), tr.ParallelEngineConfig(**tp(2) | fsdp(1, ignored_modules=["nothing"]))
        mutated = tr.ParallelEngineConfig()
        mutated.ep_plan.dispatcher = "mc3"
        configs = [late, mutated, (late, tr.ParallelEngineConfig())[rank], tr.ParallelEngineConfig(**fsdp(1 + rank))]
        errors = [repr(outcome_of(lambda each=each: tr.parallelize(model, each, device="cpu"))) for each in configs]
        assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
        assert all(map(torch.equal, model.parameters(), before.parameters()))
        return errors

    errors = in_processes(rank, 2)[1]
    expected = ["fsdp_plan.ignored_modules", "ep_plan: dispatcher", "rank 0 refused", "different models or configs"]
    assert all(text in error for text, error in zip(expected, errors, strict=True)), errors


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = torch.nn.Embedding(8, 16), torch.nn.Dropout(0.5)
        self.first, self.second = torch.nn.Linear(16, 8), torch.nn.Linear(16, 8)

    def forward(self, head):
        return getattr(self, head)(self.drop(self.embed(torch.arange(8))))


def test_replicas_agree_whatever_their_seeds_and_the_parameters_that_they_use():
    def rank(rank):
        torch.manual_seed(rank)
        with torch.device("meta"):
            model = tr.parallelize(TwoHeads(), tr.ParallelEngineConfig(), device="cpu")
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.detach().to_local().normal_()
        model(("first", "second")[rank]).mul(1 + rank).sum().backward()
        plan = {"colwise_parallel": ["first"], "rowwise_parallel": ["embed"]}
        split = tr.parallelize(TwoHeads(), tr.ParallelEngineConfig(**tp(2, **plan)), device="cpu")
        biases = [whole(head.bias.grad)[0].item() for head in (model.first, model.second)]
        return biases, model.first.weight.to_local().tolist(), split("second").tolist(), split("first").shape

    first, second = in_processes(rank, 2)
    assert first == second and first[0] == [4, 8] and first[3] == (8, 8)


def test_context_parallelism_refuses_a_layer_that_mixes_tokens():
    (model := make("llama")).model.layers[1].mlp.register_forward_hook(lambda _, args, y: y.cumsum(1))
    with pytest.raises(ValueError, match="it mixes tokens"):
        plan_model(model, tr.ParallelEngineConfig(**cp(2)), 2, "cpu")


def test_context_parallelism_refuses_to_generate():
    def rank(_):
        model = tr.parallelize(make("llama"), tr.ParallelEngineConfig(**cp(2)), device="cpu")
        return str(outcome_of(lambda: model.generate(torch.ones(1, 4).long(), use_cache=False, max_new_tokens=1)))

    assert "cannot generate" in in_processes(rank, 2)[0]


def test_a_setting_with_no_effect_is_named():
    settings = tp(1) | ep(1) | {"recompute_plan": LAYERS, "cp_plan": {"is_pack": True}}
    settings |= {"comm_plan": dict.fromkeys(("activations", "gradients", "parameters", "experts", "context"), "int8")}
    settings |= {"quantization_plan": {"quant_recipe": "mxfp8", "quant_gmm": True}}
    said = [
        text.split()[0] for text in plan_model(make("llama"), tr.ParallelEngineConfig(**settings), 1, "cpu").warnings
    ]
    assert sorted(said) == [
        *("comm_plan.activations", "comm_plan.context", "comm_plan.experts", "comm_plan.gradients"),
        *("comm_plan.parameters", "cp_plan.is_pack", "ep_plan"),
        *("quantization_plan.quant_gmm", "quantization_plan:", "recompute_plan", "tp_plan"),
    ]


@pytest.mark.integration
def test_recomputation_survives_a_pretrained_models_change_of_mode(tmp_path):
    """Its `train` and `eval` choose kernels anew, which resets the `forward` of its norms."""
    make("llama").save_pretrained(tmp_path)

    def rank(_):
        model, counts = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), []
        tr.parallelize(model, tr.ParallelEngineConfig(recompute=True, recompute_plan=["*norm"]), device="cpu")
        for is_training in (False, True, False, True):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
                model.train(is_training)(torch.ones(1, 4).long())
            counts.append(len(saved))
        return counts

    (counts,) = in_processes(rank, 1, timeout_s=60)
    assert len(set(counts)) == 1, counts


@pytest.mark.integration
def test_recomputed_blocks_can_be_wrapped_or_deleted_afterwards():
    class Scaled(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, *args, **kwargs):
            return self.block(*args, **kwargs).tanh()

    def rank(_):
        model = tr.parallelize(make("llama"), tr.ParallelEngineConfig(**RECOMPUTE), device="cpu")
        layers, calls, tokens = model.model.layers, [], torch.arange(8).view(1, 8)
        layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        layers[0] = Scaled(layers[0])
        del layers[-1]
        model(tokens, labels=tokens).loss.backward()
        return len(calls)

    assert in_processes(rank, 1) == [2]
