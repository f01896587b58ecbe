"""On a tiny model with random weights, so that nothing is downloaded."""

import dataclasses
import random
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Olmo2Config,
    Olmo2ForCausalLM,
    PreTrainedTokenizerFast,
)

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.experiments.sweeps.accuracy_candidates import describe_layers

WORDS = [f"w{number}" for number in range(50)]
SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}


@pytest.fixture(params=["gpt2", "llama"])
def folder(request, tmp_path):
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    if request.param == "gpt2":
        model = GPT2LMHeadModel(GPT2Config(**SIZES, **ends))
    elif request.param == "olmo2":
        model = Olmo2ForCausalLM(Olmo2Config(**SIZES, **ends, intermediate_size=128))
    else:
        model = LlamaForCausalLM(LlamaConfig(**SIZES, **ends, intermediate_size=128, mlp_bias=True))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
        elif request.param == "llama" and name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.data[3] *= 100  # An outlier channel.
    model.save_pretrained(tmp_path / "tiny")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 2), encoding="utf-8-sig")
    (tmp_path / "other.txt").write_text(" ".join(random.Random(0).choices(WORDS, k=300)))
    return tmp_path


@pytest.mark.integration
def test_the_kl_divergence_falls_with_bits_and_vanishes_unquantized(folder):
    configs = [tr.CommConfig(codec) for codec in ("none", "int8_hadamard", "fp8_e4m3")]
    rows = tr.accuracy(folder / "tiny", folder / "text.txt", configs=configs, device="cpu")
    baseline, none, hadamard, fp8 = (row for row in rows if row["layer"] is None)
    assert len(rows) == 4 * 5 and baseline["bits_per_value"] == 8 * 512 / 496 > hadamard["bits_per_value"]
    assert none["kl_divergence"] < 1e-10 < hadamard["kl_divergence"] < fp8["kl_divergence"] / 4
    assert none["top1_agreement"] == 1 and 0.02 < baseline["relative_error"] < 0.05


@pytest.mark.integration
@pytest.mark.parametrize("folder", ["llama"], indirect=True)
def test_calibration_a_gather_codec_and_a_codec_from_a_file(folder, capsys):
    stochastic = Path(tr.__file__).parent / "examples/codecs/stochastic.py:STOCHASTIC"
    command = ["accuracy", str(folder / "tiny"), "--text", str(folder / "text.txt"), "--device", "cpu"]
    command += [
        "--calibrate",
        str(folder / "other.txt"),
        "--codec",
        f"int8,{stochastic}",
        "--gather-codec",
        "int8,none",
        "--algorithm",
        "two_shot",
    ]
    assert main([*command, "--out", str(folder / "r.csv")]) == 0
    assert "stochastic_int4 then int8 two_shot, calibrated" in capsys.readouterr().out
    rows = [row for row in tr.read_results(folder / "r.csv") if row["layer"] is None][1:]
    assert [(row["codec"], row["gather_codec"], row["channel_scales"], row["bits_per_value"]) for row in rows] == [
        ("int8", None, None, 8.25),
        ("int8", None, "calibrated", 8.25),
        ("int8", "none", None, (8.25 + 32) / 2),
        ("int8", "none", "calibrated", (8.25 + 32) / 2),
        ("stochastic_int4", "int8", None, (4.5 + 8.25) / 2),
        ("stochastic_int4", "int8", "calibrated", (4.5 + 8.25) / 2),
        ("stochastic_int4", "none", None, (4.5 + 32) / 2),
        ("stochastic_int4", "none", "calibrated", (4.5 + 32) / 2),
    ]
    assert rows[1]["relative_error"] < rows[0]["relative_error"] / 2


@pytest.mark.parametrize("folder", ["gpt2"], indirect=True)
def test_the_calibration_text_is_never_measured(folder):
    (folder / "excerpt.txt").write_text("w7 w7\r\n" + "\r\n".join(WORDS[5:]))
    for sample in ("text.txt", "excerpt.txt"):
        with pytest.raises(ValueError, match=f"text.txt shares a passage with the calibration text {sample}"):
            tr.accuracy(folder / "tiny", folder / "text.txt", calibrate=folder / sample, device="cpu")


@pytest.mark.integration
@pytest.mark.every_case
def test_the_command(folder, capsys):
    command = [
        "accuracy",
        str(folder / "tiny"),
        "--text",
        str(folder / "text.txt"),
        "--codec",
        "int8",
        "--device",
        "cpu",
    ]
    assert main([*command, "--out", str(folder / "r.csv")]) == 0
    assert "of baseline" in capsys.readouterr().out and (folder / "r.png").exists()
    labels = [axes.get_xlabel() for axes in tr.plot(folder / "r.csv").axes]
    assert labels == ["Bits per value on the wire", "Row-parallel layer"]
    assert main([*command, "--ranks", "3", "--out", str(folder / "s.csv")]) == 1
    assert "3 ranks cannot share" in capsys.readouterr().err


def measure(folder, **options):
    rows = tr.accuracy(folder / "tiny", folder / "text.txt", device="cpu", **{"ranks": 2} | options)
    return [row for row in rows if row["codec"]]


@pytest.mark.integration
@pytest.mark.parametrize("folder", ["gpt2"], indirect=True)
def test_a_layers_sensitivity_is_the_divergence_with_only_it_quantized(folder):
    only = [{"*.1.attn.*": "int4", "*": "none"}, lambda number: "int4" if number == 0 else "none"]
    rows = measure(folder, configs=[{"*": "int4"}, *only], sensitivity=True)
    everywhere, third, first = rows[:5], rows[5:10], rows[10:]
    assert everywhere[2]["kl_divergence"] == pytest.approx(third[4]["kl_divergence"], rel=0.02)
    assert everywhere[0]["kl_divergence"] == pytest.approx(first[4]["kl_divergence"], rel=0.02)
    assert [row["kl_divergence"] > 1e-9 for row in third] == [False, False, True, False, True]
    assert [row["codec"] for row in third] == ["none", "none", "int4", "none", "mixed"]
    assert (third[2]["layer_name"], third[4]["bits_per_value"]) == ("transformer.h.1.attn.c_proj", (3 * 32 + 4.5) / 4)
    assert third[4]["layer_configs"] == "none in 0-1,3; int4 then none in 2"
    assert [len(axes.lines) for axes in tr.plot(rows).axes] == [3, 3, 3]


def test_configs_by_layer_have_a_short_description():
    codecs = ["int8"] * 3 + ["int4", "int6"] * 4 + ["int8"]
    configs = [*map(tr.CommConfig, codecs), tr.CommConfig("int8", group_size=32)]
    assert describe_layers(configs) == "int8 in 0-2,11; int4 in 3,5..9; int6 in 4,6..10; int8 group_size=32 in 12"


@pytest.mark.integration
@pytest.mark.parametrize("folder", ["gpt2"], indirect=True)
def test_carrying_lowers_the_divergence_and_starts_afresh_with_each_pass(folder):
    (folder / "copy.txt").write_bytes((folder / "text.txt").read_bytes())
    texts = [folder / "text.txt", folder / "copy.txt"]
    options = {"configs": ["int4", "none"], "calibrate": folder / "other.txt", "ranks": 2, "device": "cpu"}
    rows = tr.accuracy(folder / "tiny", texts, carry=True, **options)
    rows = [row for row in rows if row["codec"] == "int4" and row["layer"] is None]
    assert [(row["carry"], bool(row["channel_scales"])) for row in rows[:3]] == [(0, 0), (0, 1), (1, 1)]
    divergences = [row["kl_divergence"] for row in rows]
    assert divergences[:3] == divergences[3:] and divergences[2] < min(divergences[:2])


@pytest.mark.integration
@pytest.mark.parametrize("folder", ["olmo2"], indirect=True)
def test_a_model_that_normalizes_its_sums_is_not_carried(folder):
    with pytest.warns(UserWarning, match="the carried rows are left out"):
        assert {row["carry"] for row in measure(folder, configs="int4", carry=True)} == {0}


@pytest.mark.integration
@pytest.mark.parametrize("folder", ["gpt2"], indirect=True)
def test_the_command_takes_codecs_by_layer_and_quantizes_once_on_two_ranks(folder, capsys):
    command = ["accuracy", str(folder / "tiny"), "--text", str(folder / "text.txt"), "--device", "cpu", "--ranks", "2"]
    assert main([*command, "--layer-codec", "0=int8", "*=int4", "--out", str(folder / "r.csv")]) == 0
    rows = tr.read_results(folder / "r.csv")[5:]
    assert [row["bits_per_value"] for row in rows] == [8.25, 4.5, 4.5, 4.5, (8.25 + 3 * 4.5) / 4]
    assert {row["algorithm"] for row in rows} <= {"one_shot", "low_latency"}
    assert "int8 then none in 0; int4 then none in 1-3" in capsys.readouterr().out
    assert main([*command, "--layer-codec", "4=int8", "--out", str(folder / "s.csv")]) == 1
    assert "4 matches no row-parallel layer" in capsys.readouterr().err


def test_a_config_that_would_be_misnamed_raises_before_the_model_is_loaded():
    with pytest.raises(ValueError, match="two_shot would run in its place"):
        tr.accuracy("no such model", configs=tr.CommConfig("int8", "hierarchical"), device="cpu")
    with pytest.raises(ValueError, match="built-in name 'int8'"):
        tr.accuracy("no such model", configs=dataclasses.replace(tr.CODECS["int8"], group_size=32), device="cpu")
