"""On a tiny model with random weights, so that nothing is downloaded."""

import random
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import thinreduce as tr
from thinreduce.__main__ import main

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
    ]
    assert main([*command, "--out", str(folder / "r.csv")]) == 0
    assert "stochastic_int4 then int8 calibrated" in capsys.readouterr().out
    rows = [row for row in tr.read_results(folder / "r.csv") if row["layer"] is None][1:]
    assert [(row["codec"], row["gather_codec"], row["channel_scales"], row["bits_per_value"]) for row in rows] == [
        ("int8", None, None, 8.25),
        ("int8", None, "calibrated", 8.25),
        ("int8", "none", None, (8.25 + 32) / 2),
        ("stochastic_int4", "int8", None, (4.5 + 8.25) / 2),
        ("stochastic_int4", "int8", "calibrated", (4.5 + 8.25) / 2),
        ("stochastic_int4", "none", None, (4.5 + 32) / 2),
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
