"""Fine-tunes a pretrained model through the launcher, and plots its held-out loss against three exact seeds.

    python experiments/fine_tuning.py [--model distilbert/distilgpt2] [--steps 100] [--out FILE.csv]

Each run is examples/launcher/fine_tune.py on 2 ranks. The launcher's has the first seed, and default flags.
"""

import json
from pathlib import Path

import torch
from matplotlib.figure import Figure

from thinreduce.configs.checks import require_positive_int
from thinreduce.configs.meanings import DEFAULT_CODECS, GRADIENTS
from thinreduce.experiments.cli.flags import new_results_path
from thinreduce.experiments.harness.processes import run_program
from thinreduce.experiments.harness.provenance import row_measured_on
from thinreduce.experiments.harness.ranks import choose_device
from thinreduce.experiments.harness.recorder import Recorder
from thinreduce.experiments.harness.script import Script
from thinreduce.parallel.transport.topology import processor_name

_SCRIPT = Path(__file__).parent.parent / "examples" / "launcher" / "fine_tune.py"
_RANKS, _SEEDS, _CODEC = 2, (0, 1, 2), DEFAULT_CODECS[GRADIENTS]


def fine_tune(codec: str, model: str, steps: int, seed: int) -> dict[int, float]:
    """The held-out loss, by step."""
    label, launcher_flags = ("exact", None) if codec == "none" else (codec, ())
    output = run_program([str(_SCRIPT), model, str(steps), str(seed)], _RANKS, launcher_flags)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    print(f"{label}, seed {seed}: the held-out loss ends at {lines[-1]['loss']:.5f}", flush=True)
    return {line["step"]: line["loss"] for line in lines}


def draw(steps: list[int], exact: torch.Tensor, quantized: torch.Tensor, title: str) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title, fontsize=10)
    views = {"Held-out loss (nats per token)": torch.tensor(0), "Difference from the exact seeds' mean": exact.mean(0)}
    for axes, (label, origin) in zip(figure.subplots(1, 2), views.items(), strict=True):
        axes.fill_between(steps, exact.amin(0) - origin, exact.amax(0) - origin, color="0.9")
        for seed, losses, style in zip(_SEEDS, exact, ("-", "--", ":"), strict=True):
            axes.plot(steps, losses - origin, style, color="0.35", linewidth=1, label=f"exact, seed {seed}")
        axes.plot(steps, quantized - origin, "o", color="C3", markersize=4, label=f"launcher ({_CODEC}), seed 0")
        axes.set(xlabel="Step", ylabel=label)
    figure.axes[0].legend()
    return figure


def run(model: str, steps: int, out: Path | None) -> None:
    require_positive_int("steps", steps)
    out = out or new_results_path("fine_tuning")
    device = choose_device(None)
    hardware = f"{_RANKS} x {processor_name(device)}" if device.type == "cuda" else f"CPU: {processor_name(device)}"
    runs = [(_CODEC, _SEEDS[0]), *(("none", seed) for seed in _SEEDS)]
    common = row_measured_on(device, "training", hardware=hardware, ranks=_RANKS, model=model, size_bytes=0)
    curves = []
    with Recorder(out) as recorder:
        for codec, seed in runs:
            curves.append(fine_tune(codec, model, steps, seed))
            row = common | {"codec": codec, "input": f"Python's manual, seed {seed}"}
            recorder.add([row | {"step": step, "loss": loss} for step, loss in curves[-1].items()])
    losses = torch.tensor([[*curve.values()] for curve in curves], dtype=torch.float64)
    quantized, exact = losses[0], losses[1:]
    gaps, spreads = (quantized - exact[0]).abs()[1:], (exact.amax(0) - exact.amin(0))[1:]
    print(f"At the end, quantizing has moved the loss by {gaps[-1]:.5f}, and the exact seeds span {spreads[-1]:.5f}.")
    print(f"At its worst step, quantizing moves it by {(gaps / spreads).max():.1%} of that step's span.")
    title = f"{model} under DDP on {_RANKS} ranks. Measured on {hardware}"
    draw([*curves[0]], exact, quantized, title).savefig(out.with_suffix(".png"), dpi=130)
    print(f"Saved {out}, and its figure")


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    script.add_argument("--steps", type=int, default=100)
    script.add_argument("--out", type=Path, metavar="FILE.csv", help="default: a new file in results/")
    script.run(run)
