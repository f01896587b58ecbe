"""How much communication each overlap method hides on a slow link, when GEMM and collective take equally long.

    sudo .venv/bin/python experiments/shaped_overlap.py [--rate 1gbit] [--tokens N] [--hidden N] [--out FILE.csv]

Like shaped_link.py, it needs root and iproute2.
"""

import functools
from dataclasses import replace

import torch

from thinreduce.configs.checks import require_positive_int
from thinreduce.configs.comm import CommConfig
from thinreduce.configs.formats.results import Row
from thinreduce.configs.overlap.layer import TransformerLayerTPOverlapCfg
from thinreduce.experiments.shaped_link import link_script, shaped_rows
from thinreduce.experiments.sweeps.overlap import overlap_table
from thinreduce.experiments.sweeps.overlap_measure import METHODS, OverlapJob, make_trials, measure_overlap
from thinreduce.experiments.sweeps.overlap_shapes import LayerShape

_GEMMS = ("fc1_fprop", "fc1_dgrad", "fc1_wgrad", "fc2_fprop")


def compare(rate: str, out: str | None, iterations: int, tokens: int, hidden: int) -> None:
    require_positive_int("tokens", tokens)
    require_positive_int("hidden", hidden)
    trials = make_trials(TransformerLayerTPOverlapCfg(), _GEMMS, METHODS[:3], splits=[4, 8], sms=[1])
    # A process group has no programs, so one value of num_sm stands for all.
    trials = tuple(replace(trial, cfgs=tuple(cfg for cfg in trial.cfgs if cfg.num_sm == 1)) for trial in trials)
    shape, config = LayerShape(tokens, hidden, ffn_hidden=1024), CommConfig(transport="process_group")
    job = OverlapJob("defaults", shape, torch.float32, config, trials, iterations, warmup=1)
    job.require_memory(2, torch.device("cpu"))

    probe = replace(job, trials=trials[:1], iterations=3)
    first = shaped_rows(functools.partial(measure_overlap, job=probe), rate)[0]
    balanced = 32 * max(1, round(shape.ffn_hidden * first["collective_us"] / first["gemm_us"] / 32))
    job = replace(job, shape=replace(shape, ffn_hidden=balanced))
    table = overlap_table(job)

    def line(row: Row) -> str:
        alone = f"  GEMM alone {row['gemm_us']:.0f} us, collective alone {row['collective_us']:.0f} us"
        return table.line(row) + (alone if row["method"] == "none" else "")

    shaped_rows(functools.partial(measure_overlap, job=job), rate, out, table._replace(line=line))


if __name__ == "__main__":
    script = link_script(__doc__, iterations=21)
    script.add_argument("--tokens", type=int, default=2048)
    script.add_argument("--hidden", type=int, default=2048)
    script.run(compare)
