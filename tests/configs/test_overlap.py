import dataclasses
import pickle
import re
from pathlib import Path

import pytest
import yaml
from omegaconf.basecontainer import BaseContainer

from thinreduce.configs.overlap.layer import TransformerLayerTPOverlapCfg as Layer
from thinreduce.configs.overlap.methods import (
    GEMMS,
    BulkOverlapCfg,
    PipelineOverlapCfg,
    RingExchangeOverlapCfg,
    TPOverlapCfg,
    default_overlap,
    usable_methods,
)
from thinreduce.configs.overlap.presets import OVERLAP_PRESETS, overlap_preset

pytestmark = pytest.mark.filterwarnings("error")

BULK = BulkOverlapCfg(num_sm=2, cga_size=2, set_sm_margin=False, method="bulk")
PIPELINE = PipelineOverlapCfg(num_sm=4, cga_size=2, num_splits=8, set_sm_margin=True)
TEXT = "qkv_dgrad: {num_sm: 2, set_sm_margin: 0}\nfc2_fprop:\n  method: pipeline\n  num_sm: 4\n  num_splits: 8\n"
LAYER = Layer(qkv_dgrad=BULK, fc2_fprop=PIPELINE)


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "in.yaml").write_bytes(text.encode())
        return Layer.from_file(tmp_path / "in.yaml", **options)

    return load


def under(key, text):
    return f"{key}:\n" + "".join(f"  {line}\n" for line in text.splitlines())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BulkOverlapCfg(-1, 2, False), "num_sm must be positive"),
        (lambda: BulkOverlapCfg(True, 2, False), "num_sm must be an integer"),
        (lambda: RingExchangeOverlapCfg(cga_size=0), "cga_size"),
        (lambda: RingExchangeOverlapCfg(method="bulk"), "method must be 'ring_exchange'"),
        (lambda: dataclasses.replace(PIPELINE, num_splits=0), "num_splits"),
        (lambda: dataclasses.replace(PIPELINE, fp8_buf=(False,)), "fp8_buf"),
        (TPOverlapCfg, "is a base"),
        (lambda: Layer(qkv_fprop=PIPELINE), "qkv_fprop overlaps with an all-gather by method ring_exchange, not pipe"),
        (lambda: Layer(fc2_fprop=BULK), "fc2_fprop overlaps with a reduce-scatter"),
        (lambda: Layer(fc1_wgrad=PIPELINE), "fc1_wgrad .* bulk"),
        (lambda: Layer(fc1_dgrad=PIPELINE, fc1_wgrad=BULK), "fc1_wgrad must be left out"),
        (lambda: Layer(qkv_fprop={}), "qkv_fprop must be a"),
        (lambda: usable_methods("fc2_frop"), "Did you mean 'fc2_fprop'"),
    ],
)
def test_a_wrong_setting_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_defaults_follow_the_name_except_for_the_two_dgrads():
    assert default_overlap("qkv_wgrad") == BulkOverlapCfg(16, 2, True)
    assert default_overlap("fc2_fprop") == default_overlap("fc1_dgrad", "pipeline") == PipelineOverlapCfg(16, 2, 4, 1)
    assert default_overlap("fc2_dgrad") == default_overlap("qkv_dgrad", "ring_exchange") == RingExchangeOverlapCfg()
    ring = Layer.from_dict({"proj_fprop": {"method": "ring_exchange"}}).proj_fprop
    assert ring == RingExchangeOverlapCfg(num_sm=16, cga_size=2, set_sm_margin=True)


def test_none_resolves_to_the_default_unless_the_dgrad_took_the_collective():
    defaults = {gemm: default_overlap(gemm) for gemm in GEMMS}
    assert Layer().resolved() == defaults
    assert Layer(fc1_dgrad=PIPELINE).resolved() == defaults | {"fc1_dgrad": PIPELINE, "fc1_wgrad": None}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT + "qkv_wgrad: null\n",
        "name: run\n" + under("model", "hidden_size: 8\n" + under("ub_tp_comm_overlap_cfg", TEXT)),
        under("train", TEXT) + under("eval", TEXT),
        "common: &few {num_sm: 2}\n" + TEXT.replace("num_sm: 2", "<<: *few"),
    ],
)
def test_files_as_people_save_them(load, text):
    assert load(text) == LAYER
    assert load(text).qkv_dgrad.set_sm_margin is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("num_splits", "num_split"), "fc2_fprop: unknown key 'num_split'. Did you mean 'num_splits'"),
        (TEXT.replace("pipeline", "pipline"), "fc2_fprop: method .* Did you mean 'pipeline'"),
        (TEXT + "fc1_frop: &a {}", "unknown GEMM 'fc1_frop'. Did you mean 'fc1_fprop'"),
        (TEXT + "mlp: {num_sm: 2}", "unknown GEMM 'mlp'"),
        ("a: {b: {QKV_fprop: {}}}", "a.b: unknown GEMM 'QKV_fprop'. Did you mean 'qkv_fprop'"),
        (TEXT + "qkv_dgrad: {}", "line 6: duplicate key 'qkv_dgrad'"),
        ("qkv_fprop: ring_exchange", "qkv_fprop: the entry must hold keys"),
        ("qkv_fprop: {aggregate: 2}", "qkv_fprop: aggregate must be true, false, 0 or 1"),
        ("qkv_fprop: {method: pipeline}", ".*all-gather"),
        ("fc2_wgrad: {use_c: 1}", "fc2_wgrad: .* Did you mean 'use_ce'"),
        ("model: {ub_tp_comm_overlap_cfg: null}", "no overlap config"),
    ],
)
def test_a_fault_in_a_file_is_located(load, text, message):
    with pytest.raises(ValueError, match=f"in.yaml: {message}"):
        load(text)


def test_one_of_several_configs_is_chosen_by_key(load):
    text = under("small", "qkv_fprop: {}") + under("large", under("overlap", TEXT))
    with pytest.raises(ValueError, match=r"choose one of small, large\.overlap"):
        load(text)
    assert load(text, key="large.overlap") == LAYER
    with pytest.raises(ValueError, match="Did you mean 'small'"):
        load(text, key="smal")


def test_upstream_keys_are_named_and_survive(load):
    with pytest.warns(UserWarning, match=r"in\.yaml: .*qkv_fprop\.use_ce, qkv_fprop\.num_splits, fc2_wgrad"):
        layer = load("qkv_fprop: {use_ce: 0, num_splits: 4}\nfc2_wgrad: {method: external}")
    changed = dataclasses.replace(layer, qkv_fprop=dataclasses.replace(layer.qkv_fprop, num_sm=3))
    written = pickle.loads(pickle.dumps(changed)).to_dict()
    assert written["qkv_fprop"].items() >= {"use_ce": False, "num_splits": 4, "num_sm": 3}.items()
    assert written["fc2_wgrad"] == {"method": "external"}
    assert dataclasses.asdict(layer) == dict.fromkeys(GEMMS) | {"qkv_fprop": dataclasses.asdict(layer.qkv_fprop)}


def test_every_preset_is_written_as_transformer_engine_takes_it(tmp_path):
    for layer in [Layer(), *(preset.config for preset in OVERLAP_PRESETS.values())]:
        layer.to_file(path := tmp_path / "out.yaml")
        entries = {gemm: entry for gemm, entry in dataclasses.asdict(layer).items() if entry is not None}
        assert yaml.safe_load(path.read_text()) == entries
        assert Layer.from_file(path) == Layer.from_dict(dataclasses.asdict(layer)) == layer


def test_writing_warns_of_what_transformer_engine_refuses(tmp_path):
    atomic = RingExchangeOverlapCfg(atomic_gemm=True)
    with pytest.warns(UserWarning, match="only one of fc1_fprop and fc2_fprop"):
        Layer(fc2_fprop=atomic).to_file(tmp_path / "out.yaml")
    with pytest.warns(UserWarning, match=r"outside its FP8 mode\.$"):
        Layer(fc1_fprop=atomic, fc2_fprop=atomic, qkv_dgrad=PIPELINE).to_file(tmp_path / "out.yaml")
    assert "# Megatron needs tp_comm_overlap_rs_dgrad to run qkv_dgrad" in (tmp_path / "out.yaml").read_text()


def test_each_preset_is_found_by_name_and_by_workload():
    assert len(OVERLAP_PRESETS) == 19
    for name, preset in OVERLAP_PRESETS.items():
        workload = {field: value for field, value in vars(preset).items() if field != "config"}
        assert overlap_preset(name) is overlap_preset(**workload) is preset.config
        assert preset.dtype == "fp8" or not any(entry.get("fp8_buf") for entry in preset.config.to_dict().values())
    layer = overlap_preset("bf16_h100_h16384_tp8_cp2_mbs1_seqlen8192")
    assert layer is overlap_preset(model="llama-3.1-405b", gpu="H100", dtype="bf16")
    assert (layer.qkv_wgrad, layer.fc2_fprop) == (BulkOverlapCfg(24, 2, False), PipelineOverlapCfg(8, 2, 4, True))
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.qkv_wgrad.num_sm = 1
    with pytest.raises(TypeError):
        OVERLAP_PRESETS["mine"] = None


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"name": "bf16_h100_h8192_tp4_mbs1_seqlen8129"}, "nearest are:\n  userbuffers_bf16_h100_h8192_tp4_mbs1"),
        ({"gpu": "h100", "dtype": "bf16", "hidden": 12000}, "nearest are:\n  userbuffers_bf16_h100_h12288"),
        ({"lora": True}, "2 overlap presets fit lora=True.*\n.*4096_lora.*\n.*2048_lora"),
        ({}, "19 overlap presets"),
        ({"tp": 0}, "tp must be positive"),
    ],
)
def test_a_lookup_that_fails_says_what_there_is(query, message):
    with pytest.raises(ValueError, match=message):
        overlap_preset(**query)


def test_the_manual_lists_the_presets_that_exist():
    page = (Path(__file__).parents[2] / "docs/overlap.md").read_text()
    assert re.findall(r"^\| .* \| `(\w+_seqlen\w+)` \|$", page, re.MULTILINE) == [
        name.removeprefix("userbuffers_") for name in OVERLAP_PRESETS
    ]


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("num_sm: 2", "num_sm: '${oc.decode:${oc.env:UNSET,2}}'"),
        TEXT.replace("num_sm: 2", "num_sm: '${oc.decode:${oc.env:TWO,16}}'"),
        TEXT.replace("pipeline", "'${oc.env:UNSET,pipe}line'"),
        TEXT.replace("num_sm: 2", "num_sm: '${oc.select:model.absent,2}'"),
        "sm: [1, 2]\nfew: ${sm}\n" + TEXT.replace("num_sm: 2", "num_sm: '${few[1]}'"),
        under("model", "sm: 2\nlr: ${mul:1,2}\nshell: ${#\n" + under("x", TEXT.replace("sm: 2", "sm: '${...sm}'"))),
    ],
)
def test_omegaconf_expressions(load, monkeypatch, text):
    monkeypatch.setenv("TWO", "2")
    assert text != TEXT and load(text) == LAYER


def test_an_environment_variable_that_is_not_decoded_is_read_with_a_warning(load):
    with pytest.warns(UserWarning, match="qkv_fprop.aggregate: .* is read as False"):
        assert load("qkv_fprop:\n  aggregate: ${oc.env:UNSET,False}").qkv_fprop.aggregate is False


def references(link, length, start="x"):
    steps = "".join(f"k{i + 1}: {link.replace('@', f'${{k{i}}}')}\n" for i in range(length))
    return f"k0: {start}\n{steps}qkv_fprop: ${{k{length}}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("qkv_fprop: ${oc.env:UNSET}", "qkv_fprop: Environment variable 'UNSET' not found"),
        ("qkv_fprop:\n  num_sm: ${model.sm}", "qkv_fprop.num_sm: it refers to 'model.sm', which is not in this file"),
        ("qkv_fprop: ${a", "qkv_fprop: .* not valid in OmegaConf's syntax"),
        ("qkv_fprop: {num_sm: '${qkv_fprop}'}", ".*qkv_fprop refers to itself"),
        ("unused: 1\nqkv_fprop: {}", "unknown GEMM 'unused'"),
        (references("@", 100), ".*limit of 64 levels"),
        (references("@@@@", 20, "x" * 100_000), ".*limit of 200,000 values"),
        (references("['@', '@']", 20, [0] * 10_000), ".*limit of 200,000 values"),
        (references("@@", 20), ".*limit of 2,000 expressions"),
    ],
    ids=range(9),
)
def test_a_fault_in_an_expression_is_located(load, text, message):
    with pytest.raises(ValueError, match=f"in.yaml: {message}"):
        load(text)


@pytest.mark.parametrize(
    "expression", ["${eval:1}", "${${oc.env:UNSET,eval}:1}", r"${oc.decode:'\${eval:1}'}", "${oc.coerce:os.x,1}"]
)
def test_expressions_never_call_the_programs_resolvers(load, monkeypatch, expression):
    calls = []
    monkeypatch.setitem(BaseContainer._resolvers, "eval", lambda *args: calls.append(args))
    with pytest.raises(ValueError, match="runs no code"):
        load(f"qkv_fprop:\n  num_sm: {expression}")
    assert not calls
