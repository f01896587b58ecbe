import dataclasses

import pytest
import torch
from helpers import RELEASED_FILES

import thinreduce as tr
from thinreduce.configs.engine.module_patterns import matches

VERSION_1 = tr.ParallelEngineConfig(
    fully_shard_parallel_size=2,
    tensor_parallel_size=2,
    fsdp_plan=tr.FSDPPlanConfig(None, {"model.layers.{*}": {"reshard_after_forward": False}}, torch.bfloat16),
    tp_plan=tr.TPPlanConfig(["*.up_proj"], "*.down_proj"),
    ep_plan=tr.EPPlanConfig(dispatcher="mc2"),
    quantization_plan=tr.QuantizeConfig(quant_recipe="mxfp8", extra_args={"note": [1, 2]}),
    comm_plan=tr.CommPlanConfig(tr.CommConfig("int8_hadamard"), tr.CommConfig("int8", group_size=64)),
)
NEWER_KEYS = tr.ParallelEngineConfig(
    tp_plan="auto", comm_plan=tr.CommPlanConfig(experts="int8", context="fp8_e4m3", exempt=["*.bias"])
)
TRAINER = """
model: {model_id: toy, tokenizer_name_or_path: None, quant_recipe: mxfp8, quant_block_size: 32}
parallel:
  fsdp_size: 8
  tp_size: 2
  ep_size: 4
  ep_dispatcher: fused
  reshard_after_forward: False
  recompute: True
training: {lr: 1e-05}
"""


def test_format_version_1_opens_whole():
    assert tr.ParallelEngineConfig.from_file(RELEASED_FILES / "engine_v1.yaml") == VERSION_1


@pytest.mark.parametrize("config", [VERSION_1, NEWER_KEYS, tr.ParallelEngineConfig()])
def test_round_trips(config, tmp_path):
    for name in ("a.yaml", "a.json"):
        config.to_file(tmp_path / name)
        assert tr.ParallelEngineConfig.from_file(tmp_path / name) == config
    assert config.from_dict(config.to_dict()) == config.from_dict(dataclasses.asdict(config)) == config


def test_a_trainers_file_gets_its_defaults_only_for_what_is_on(tmp_path):
    (tmp_path / "on.yaml").write_bytes(TRAINER.replace("\n", "\r\n").encode("utf-8-sig"))
    config = tr.ParallelEngineConfig.from_file(tmp_path / "on.yaml")
    assert (config.fully_shard_parallel_size, config.tensor_parallel_size, config.expert_parallel_size) == (8, 2, 4)
    assert config.fsdp_plan.apply_modules["lm_head"] == {"reshard_after_forward": False}
    assert (config.fsdp_plan.param_dtype, config.fsdp_plan.num_to_forward_prefetch) == ("bf16", 1)
    assert config.ep_plan == tr.EPPlanConfig(["model.layers.{*}.mlp.experts"], "fused")
    assert config.recompute_plan == ["model.layers.{*}"] and config.tp_plan.rowwise_parallel[0] == "*.o_proj"
    assert config.quantization_plan == tr.QuantizeConfig(quant_recipe="mxfp8", quant_ignored_modules=["lm_head"])
    (tmp_path / "off.yaml").write_text("parallel: {fsdp_size: 8, tp_size: 1}")
    config = tr.ParallelEngineConfig.from_file(tmp_path / "off.yaml")
    assert (config.tp_plan, config.ep_plan, config.recompute_plan) == (tr.TPPlanConfig(), tr.EPPlanConfig(), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRAINER.replace("fsdp_size", "fsdp_sise"), "parallel: unknown key 'fsdp_sise'. Did you mean 'fsdp_size'"),
        (TRAINER.replace("parallel:", "paralel:"), "Did you mean 'parallel'"),
        (TRAINER.replace("tp_size: 2", "tp_size: -3"), "tp_size must be positive"),
        (TRAINER.replace("fused", "fuzed"), "ep_plan: dispatcher must be one of eager, fused, mc2"),
        (TRAINER.replace("mxfp8", "nvfp4"), "quantization_plan: quant_recipe must be"),
        (TRAINER.replace("quant_recipe", "quant_recipy"), "Did you mean 'quant_recipe'"),
        ("format_version: 2", "needs a newer thinreduce"),
        ("tp_plan: {colwise: [a]}", "Did you mean 'colwise_parallel'"),
        ("tp_plan: atuo", "Did you mean 'auto'"),
        ("recompute_plan: ['layers.{3-1}']", "recompute_plan: in 'layers.{3-1}', braces"),
        ("fsdp_plan: {param_dtype: int8}", "fsdp_plan: param_dtype"),
        ("fsdp_plan: {apply_modules: {a: {mesh: 1}}}", "unknown keyword of fully_shard 'mesh'"),
        ("context_parallel_type: ring", "context_parallel_type must be one of ulysses"),
        ("quantization_plan: {quant_format: HIF8}", "quant_format"),
        ("comm_plan: {gradients: int9}", "comm_plan: gradients: codec"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_field(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.yaml") as caught:
        tr.ParallelEngineConfig.from_file(tmp_path / "bad.yaml")
    assert message in str(caught.value)


def test_plans_are_copied_and_a_function_cannot_be_saved(tmp_path):
    plan = tr.EPPlanConfig(["a"], print)
    config = tr.ParallelEngineConfig(ep_plan=plan)
    config.ep_plan.apply_modules.append("b")
    assert plan.apply_modules == ["a"] and config.from_dict(config.to_dict()) == config
    with pytest.raises(ValueError, match=r"ep_plan\.dispatcher"):
        config.to_file(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("model.layers.{*}", "model.layers.12", "model.layers.1.mlp"),
        ("model.layers.*", "model.layers.1.mlp", "model.layers"),
        ("layers.{2-11}.?", "layers.10.a", "layers.1.a"),
        ("*{1-3}", "layers.12", "layers.4"),
        ("a[0].b", "a[0].b", "a0.b"),
        ("*a" * 30, "a" * 60, "a" * 60 + "b"),
    ],
)
def test_patterns(pattern, yes, no):
    assert matches(pattern, yes) and not matches(pattern, no)
