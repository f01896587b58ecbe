"""Programs that know nothing of thinreduce, run through `python -m thinreduce.run`."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import torchrun

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.configs.formats.channel_scales_file import read_calibration
from thinreduce.experiments.harness.processes import run_program

EXAMPLES = Path(tr.__file__).parent / "examples" / "launcher"
pytestmark = pytest.mark.integration


def launch(script, *arguments, flags=()):
    source = (EXAMPLES / script).read_text()
    assert "thinreduce" not in source.replace(ast.get_docstring(ast.parse(source), clean=False), "")
    done = torchrun(2, "-m", "thinreduce.run", *flags, str(EXAMPLES / script), *map(str, arguments))
    assert "thinreduce" not in done.stdout
    return done.stdout + done.stderr[done.stderr.index("thinreduce: ") :]


def quantized_calls(output):
    """By collective, dtype and codec."""
    return {
        tuple(kind): int(calls)
        for *kind, calls in re.findall(r"(?m)^0,1 +(\w+) +(\w+) +(\w+(?: then \w+)?) +(\d+)", output)
    }


def losses(output):
    return [float(loss) for loss in re.findall(r"(?<!_)loss\W+([\d.]+)", output)]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """A small Llama that has learned to count, so that it is sure of each next token."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=128, **sizes)), torch.arange(128).view(4, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for step in range(12):
        model(shifted := (tokens + step) % 128, labels=shifted).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return folder


def test_ddp():
    output, exact = launch("train_ddp.py", 4), run_program([str(EXAMPLES / "train_ddp.py"), "4"], 2, timeout_s=500)
    (first, last), (exact_first, exact_last) = (re.search(r"loss (\S+) to (\S+),", o).groups() for o in (output, exact))
    assert first == exact_first
    assert float(first) - float(last) == pytest.approx(float(exact_first) - float(exact_last), rel=0.01)
    assert quantized_calls(output)["all_reduce", "float32", "fp8_e4m3"] >= 4
    assert output.count("calls quantized") == 1


def test_fsdp_saves_and_resumes_exactly(tmp_path):
    flags = ["--codec", "int8", "--min-bytes", "64K"]
    output = launch("train_fsdp.py", tmp_path / "straight", 4, flags=flags)
    assert quantized_calls(output) == {("reduce_scatter", "float32", "int8"): 4 * 4}
    halves = [launch("train_fsdp.py", tmp_path / "resumed", 2, flags=flags) for _ in range(2)]
    assert losses("".join(halves)) == losses(output) and len(losses(output)) == 4
    gathered = torch.load(tmp_path / "straight" / "model.pt")
    shards = {"model": {name: torch.empty_like(weight) for name, weight in gathered.items()}}
    dcp.load(shards, checkpoint_id=tmp_path / "resumed" / "sharded", no_dist=True)
    assert gathered and all(torch.equal(shards["model"][name], weight) for name, weight in gathered.items())


def test_trainer(model_folder, tmp_path):
    output = launch("train_with_trainer.py", model_folder, tmp_path)
    assert quantized_calls(output)["all_reduce", "float32", "fp8_e4m3"] >= 8
    assert losses(output)[-1] < losses(output)[0]


def test_accelerate():
    output = launch("train_with_accelerate.py")
    assert quantized_calls(output)["all_reduce", "float32", "fp8_e4m3"] >= 8
    assert losses(output)[-1] < losses(output)[0]


def test_fine_tuning_draws_the_launchers_run_among_the_exact_ones(model_folder, tmp_path):
    command = [sys.executable, EXAMPLES.parents[1] / "experiments" / "fine_tuning.py", "--model", model_folder]
    subprocess.run([*command, "--steps", "3", "--out", tmp_path / "f.csv"], check=True, timeout=500)
    quantized, same_seed, *others = (row["loss"] for row in tr.read_results(tmp_path / "f.csv") if row["step"] == 3)
    assert 0 < abs(quantized - same_seed) < max(abs(other - same_seed) for other in others)
    assert (tmp_path / "f.png").exists()


def test_tensor_parallel_generation(model_folder):
    output = launch("generate_tp.py", model_folder)
    # The prompts' sums after attention and the MLP reach the floor, and a decoding step's do not.
    assert quantized_calls(output) == {("all_reduce", "float32", "int8_hadamard then none"): 2}
    assert f"tokens {[list(range(row + 32, row + 36)) for row in range(32)]}" in output


_LOGIT_ERROR = """import sys, torch
from transformers import AutoModelForCausalLM, DistributedConfig
ids, whole = torch.arange(128).view(4, 32), AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=DistributedConfig(tp_plan="auto"))
with torch.no_grad():
    print(f"error {(model(ids).logits - whole(ids).logits).norm():.6f} ")
torch.distributed.destroy_process_group()
"""


def with_outlier_channels(folder, copy):
    """As in a real model, the sums have a few large channels, which the norms then damp."""
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(shutil.copytree(folder, copy))
    for name, weight in model.state_dict().items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "norm.weight")):
            weight[::32] *= 1 / 32 if weight.dim() == 1 else 32
    model.save_pretrained(copy)
    return copy


def test_a_calibration_file_lowers_the_error_of_the_logits(model_folder, tmp_path):
    model_folder = with_outlier_channels(model_folder, tmp_path / "outliers")
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    (script := tmp_path / "script.py").write_text(_LOGIT_ERROR)
    command = ["calibrate", str(model_folder), "--text", str(text), "-o", path := str(tmp_path / "model.yaml")]
    assert main([*command, "--layer-codec", "*.o_proj=int6", "--no-carry"]) == 0
    stored = read_calibration(path)
    assert not stored.carry and [each.codecs for each in stored.layers.values()] == [tr.CommConfig("int6"), None]
    assert main([*command, "--layer-codec", "*.typo=int6"]) == 1 and main(command) == 0
    plain, calibrated = (
        torchrun(2, "-m", "thinreduce.run", "--min-bytes", "0", *flags, str(script), str(model_folder))
        for flags in ([], ["--calibration", path])
    )
    before, after = (float(re.search(r"error (\d+\.\d+)", each.stdout)[1]) for each in (plain, calibrated))
    assert 0 < after < 0.9 * before
    assert "2 had channel scales, 0 had a codec from the file, and 2 carried" in calibrated.stderr


@pytest.mark.gpus(2)
@pytest.mark.processes
@pytest.mark.peer_access
@pytest.mark.not_in_ci
@pytest.mark.parametrize(
    "script", ["train_with_accelerate.py", "train_with_trainer.py", "fine_tune.py", "generate_tp.py"]
)
def test_the_hugging_face_examples_over_nccl(script, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # On a GPU, transformers would download some.
    output = launch(script, model_folder, 3 if script == "fine_tune.py" else tmp_path)
    codec = "int8_hadamard then none" if script == "generate_tp.py" else "fp8_e4m3"
    assert quantized_calls(output).keys() == {("all_reduce", "float32", codec)}


@pytest.mark.parametrize("flags", [[], ["--all-gather"], ["--every-sum"], ["--all-to-all"]])
def test_a_sum_or_an_exchange_of_unknown_meaning_needs_its_flag(flags, tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, torch.distributed as dist\ndist.init_process_group()\nx = torch.rand(2**18)\n"
        "dist.all_reduce(x), dist.all_to_all_single(x.clone(), x), dist.all_gather([x.clone(), x.clone()], x)\n"
    )
    expected = {
        "--every-sum": {("all_reduce", "float32", "fp8_e4m3"): 1},
        "--all-to-all": {("all_to_all", "float32", "int8_hadamard"): 1},
    }
    done = torchrun(2, "-m", "thinreduce.run", *flags, str(tmp_path / "script.py"))
    assert quantized_calls(done.stderr) == expected.get("".join(flags), {})


def test_the_manuals_example(tmp_path):
    page = Path(__file__).parents[1] / "docs" / "backend.md"
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    assert quantized_calls(torchrun(2, str(tmp_path / "example.py")).stdout)["all_to_all", "float32", "int6"] == 1


def test_the_program_sees_what_python_would_give_it(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 3")
    (tmp_path / "script.py").write_text(
        "import atexit, pickle, sys, neighbour\nclass Own: pass\natexit.register(lambda: print(pickle.dumps(Own)))\n"
        "print(__name__, sys.argv[1:])\nsys.exit(neighbour.STATUS)"
    )
    arguments = ["--codec", "its own", "--", "-m", "--help"]
    for program, folder in (([str(tmp_path / "script.py")], None), (["-m", "script"], tmp_path)):
        command = [sys.executable, "-m", "thinreduce.run", "--codec", "int4", *program, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
        assert done.returncode == 3 and "Own" in done.stdout, done.stderr
        assert done.stdout.startswith(f"__main__ {arguments}\n") and "nothing was quantized, because" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["missing.py"], "missing.py is not a file"),
        (["--codec", "int9", __file__], "codec must be one of"),
        (["--ranks-per-numa", "0", __file__], "--ranks-per-numa must be positive"),
        (["--calibration", "missing.yaml", __file__], "missing.yaml"),
        (["--min-bytes", "big", __file__], "not a whole number of bytes"),
    ],
)
def test_bad_flags(arguments, message, monkeypatch, capsys):
    from thinreduce import run

    monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
    with pytest.raises(SystemExit):
        run._main()
    assert message in capsys.readouterr().err
