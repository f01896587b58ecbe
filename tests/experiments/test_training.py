import subprocess
import sys
from pathlib import Path

import pytest
from helpers import torchrun

import thinreduce as tr

ROOT = Path(tr.__file__).parent
pytestmark = pytest.mark.integration


def test_quantized_training_follows_exact_training_with_a_quarter_of_the_bytes(tmp_path):
    flags = ["--steps", "40", "--codec", "int8", "--device", "cpu", "--out", tmp_path / "t.csv"]
    subprocess.run([sys.executable, ROOT / "experiments/training.py", *flags], check=True, timeout=500)
    rows = tr.read_results(tmp_path / "t.csv")
    exact, int8 = (row for row in rows if row["step"] == 40)
    assert exact["loss"] < 0.6 * rows[0]["loss"] and 0 < abs(int8["loss"] / exact["loss"] - 1) < 0.01
    assert exact["sent_bytes"] == pytest.approx(40 * exact["size_bytes"], rel=0.02)
    assert 8.25 / 32 < int8["sent_bytes"] / exact["sent_bytes"] < 8.75 / 32  # The small parameters go exact.
    assert [axes.get_xlabel()[:5] for axes in tr.plot(rows).axes] == ["Step", "Bytes"]


def test_a_pretrained_model_generates_under_tensor_parallelism():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    printed = torchrun(3, ROOT / "examples/generate.py").stdout
    assert "o_proj (30): row-wise over tp, sent as int8_hadamard" in printed and "is Paris" in printed
