"""Trains a small language model under DDP, with exact and with quantized gradients, and plots the losses.

    python experiments/training.py [--codec int8,int4] [--steps 300] [--text FILE] [--out FILE.csv]

The default text is Python's manual. Every run starts from the same weights, and sees the same batches.
"""

import functools
import math
import pydoc_data.topics
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinreduce as tr
from thinreduce.configs.checks import require_positive_int
from thinreduce.configs.formats.results import Row, rounded
from thinreduce.configs.formats.text_files import MAX_PROSE_BYTES, read_bytes
from thinreduce.experiments.cli.flags import add_rank_flags, new_results_path
from thinreduce.experiments.harness.provenance import measured_row
from thinreduce.experiments.harness.ranks import choose_device, count_ranks, is_first_rank, run_on_ranks
from thinreduce.experiments.harness.recorder import Recorder, Table
from thinreduce.experiments.harness.script import Script
from thinreduce.parallel.communicator import sibling
from thinreduce.parallel.integrations.ddp import layout_of_bucket
from thinreduce.parallel.integrations.exemptions import split_buffer

_CONTEXT, _WIDTH, _LAYERS, _HEADS, _BATCH = 64, 128, 2, 4, 16
_HELD_OUT_WINDOWS, _EVALUATIONS, _PEAK_RATE, _WARMUP_STEPS = 256, 15, 3e-3, 20
_FEEDBACK = "+feedback"


class ByteModel(nn.Module):
    """A causal transformer that predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(_LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss."""
        x = self.bytes(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT, x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def train_each(world: tr.Communicator, text: bytes, name: str, runs: Sequence[str], steps: int) -> Iterator[list[Row]]:
    """A run is a codec's name, with "+feedback" for error feedback."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(world.device)
    # Every tenth window is held out, so that both parts come from all over the text.
    windows = data.unfold(0, _CONTEXT + 1, _CONTEXT + 1)
    is_held_out = torch.arange(len(windows), device=world.device) % 10 == 0
    held_out = windows[is_held_out][:: max(1, len(windows) // 10 // _HELD_OUT_WINDOWS)].long()
    for run in runs:
        codec = run.removesuffix(_FEEDBACK)
        with sibling(world, tr.CommConfig(codec)) as comm:
            common = {"implementation": "thinreduce", "codec": codec, "input": name, "dtype": "float32"}
            common["collective"] = "all_reduce" if run == codec else "all_reduce_feedback"
            progress = _train(tr.DDPState(comm, run != codec), windows[~is_held_out], held_out, steps)
            yield [measured_row(comm, "training", **common, **cells) for cells in progress]


def _train(state: tr.DDPState, windows: torch.Tensor, held_out: torch.Tensor, steps: int) -> Iterator[Row]:
    comm, sent = state.comm, []

    def counting_hook(state: tr.DDPState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        layout = layout_of_bucket(bucket.buffer(), bucket.parameters(), [False] * len(bucket.parameters()))
        for part in split_buffer(layout, comm.config):
            sent.append(comm.explain(bucket.buffer()[: part.length], part.config_from(comm.config)).wire_bytes)
        return tr.ddp_hook(state, bucket)

    torch.manual_seed(0)
    model, batches = ByteModel().to(comm.device), torch.Generator().manual_seed(comm.rank)
    ddp, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    ddp.register_comm_hook(state, counting_hook)
    for step in range(1, steps + 1):
        decay = (1 + math.cos(math.pi * step / (steps + 1))) / 2
        optimizer.param_groups[0]["lr"] = _PEAK_RATE * min(1, step / _WARMUP_STEPS) * decay
        ddp(windows[torch.randint(len(windows), (_BATCH,), generator=batches)].long()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == steps or step % max(1, steps // _EVALUATIONS) == 0:
            with torch.no_grad():
                loss = rounded(model(held_out).item())
            size = sum(each.nbytes for each in model.parameters())
            yield {"step": step, "loss": loss, "sent_bytes": sum(sent), "size_bytes": size}


def run(codec: str, steps: int, text: Path | None, ranks: int | None, device: str | None, out: Path | None) -> None:
    require_positive_int("steps", steps)
    runs = tuple(dict.fromkeys(["none", *codec.split(",")]))
    for each in runs:
        tr.CommConfig(each.removesuffix(_FEEDBACK))
    data = read_bytes(text, MAX_PROSE_BYTES) if text else "\n".join(pydoc_data.topics.topics.values()).encode()
    if len(data) < (least := 20 * (_CONTEXT + 1)):
        raise ValueError(f"{text} has {len(data)} bytes, and training needs at least {least}")
    name = text.name if text else "Python's manual"
    place, out = choose_device(device), out or new_results_path("training")
    ranks = count_ranks(ranks, place)
    if place.type == "cuda" and ranks > torch.cuda.device_count():
        raise ValueError(f"DDP needs a GPU for each of its {ranks} ranks: pass --device cpu")
    task = functools.partial(train_each, text=data, name=name, runs=runs, steps=steps)
    with Recorder(out, table=Table("training", len(runs), lambda row: "", _line)) as recorder:
        run_on_ranks(task, ranks, place, recorder.add)
    if is_first_rank():
        exact, *others = (row for row in recorder.rows if row["step"] == steps)
        for row in others:
            change, share = row["loss"] / exact["loss"] - 1, row["sent_bytes"] / exact["sent_bytes"]
            print(f"{_label(row)}: the final held-out loss is {change:+.3%} from exact, with {share:.1%} of the bytes")
        tr.plot(recorder.rows, out=out.with_name(f"{out.stem}.png"))
        print(f"Saved {out}, and its figure")


def _label(row: Row) -> str:
    return row["codec"] if row["collective"] == "all_reduce" else row["codec"] + _FEEDBACK


def _line(row: Row) -> str:
    return f"{_label(row):<16} step {row['step']:5}  loss {row['loss']:.4f}  {row['sent_bytes'] / 1e6:8.1f} MB sent"


if __name__ == "__main__":
    script = Script(__doc__)
    add = script.add_argument
    add("--codec", default="fp8_e4m3,int8,int8_hadamard,int4,int4+feedback", help="besides none (default: %(default)s)")
    add("--steps", type=int, default=300)
    add("--text", type=Path, metavar="FILE", help="read as bytes")
    add_rank_flags(script)
    add("--out", type=Path, metavar="FILE.csv", help="default: a new file in results/")
    script.run(run)
