"""Each kind of plan trains a small Hugging Face model on GPUs, and starts from the loss that it has on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_processes import on_gpus
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import thinreduce as tr

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "experts_implementation": "eager"}
FSDP = {"fsdp_plan": {"apply_modules": ["model.layers.{*}"], "param_dtype": "bf16", "reduce_dtype": "fp32"}}
EXPERTS = FSDP | {"expert_parallel_size": 2, "ep_plan": {"apply_modules": ["*.experts"]}}
PLANS = {
    "fsdp": FSDP | {"fully_shard_parallel_size": 2, "comm_plan": {"gradients": "int8"}},
    "tp": {"tensor_parallel_size": 2, "tp_plan": "auto", "comm_plan": {"activations": "int8"}},
    "cp": FSDP | {"context_parallel_size": 2, "comm_plan": {"context": "int8"}},
    "ep": EXPERTS | {"comm_plan": {"experts": "int8"}},
    "ep_mc2": EXPERTS | {"ep_plan": EXPERTS["ep_plan"] | {"dispatcher": "mc2"}},
}


@on_gpus()
@pytest.mark.not_in_ci
@pytest.mark.parametrize("plan", PLANS)
def test_a_plan_trains_saves_and_copies(plan, tmp_path):
    if plan.startswith("ep"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **MOE))
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    batch = torch.randint(256, (8, 16))
    expected = model(batch, labels=batch).loss.item()
    state = tr.parallel_state(tr.parallelize(model, tr.ParallelEngineConfig(**PLANS[plan])))
    optimizer, scaler, losses = torch.optim.AdamW(state.parameter_groups()), state.grad_scaler(), []
    own = batch.chunk(state.data_size)[state.data_rank].cuda()
    for _ in range(2):
        scaler.scale(loss := model(own, labels=own).loss).backward()
        scaler.unscale_(optimizer)
        state.clip_grad_norm_(1.0)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach().clone(), dist.ReduceOp.AVG)
        losses.append(loss.item())
    assert abs(losses[0] - expected) < 0.02 and losses[1] < losses[0], (expected, losses)

    if plan in ("fsdp", "tp"):
        weights, moments = get_state_dict(model, optimizer)
        dcp.save(saved := {"model": weights, "optimizer": moments}, checkpoint_id=tmp_path)
        dcp.load(saved, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        with torch.no_grad():
            assert torch.equal(copy.deepcopy(model)(own).logits, model(own).logits)
    state.close()
