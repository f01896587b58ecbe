"""How much communication each overlap method hides on a slow link, when GEMM and collective take equally long.

    sudo .venv/bin/python experiments/shaped_overlap.py [--rate 1gbit] [--tokens N] [--hidden N] [--out FILE.csv]

Like shaped_link.py, it needs root and iproute2.
"""

import argparse
import functools
from dataclasses import replace

import torch

from thinreduce.configs.checks import require_positive_int
from thinreduce.configs.comm import CommConfig
from thinreduce.configs.overlap.layer import TransformerLayerTPOverlapCfg
from thinreduce.experiments.harness.recorder import describe_origin
from thinreduce.experiments.shaped_link import link_parser, run_script, shaped_rows
from thinreduce.experiments.sweeps.overlap import measure_overlap, overlap_table
from thinreduce.experiments.sweeps.overlap_measure import METHODS, OverlapJob, make_trials
from thinreduce.experiments.sweeps.overlap_shapes import LayerShape

_GEMMS = ("fc1_fprop", "fc1_dgrad", "fc1_wgrad", "fc2_fprop")


def compare(options: argparse.Namespace) -> None:
    require_positive_int("tokens", options.tokens)
    require_positive_int("hidden", options.hidden)
    trials = make_trials(TransformerLayerTPOverlapCfg(), _GEMMS, METHODS[:3], splits=[4, 8], sms=[1])
    # A process group has no programs, so one value of num_sm stands for all.
    trials = tuple(replace(trial, cfgs=tuple(cfg for cfg in trial.cfgs if cfg.num_sm == 1)) for trial in trials)
    shape, config = LayerShape(options.tokens, options.hidden, ffn_hidden=1024), CommConfig(transport="process_group")
    job = OverlapJob("defaults", shape, torch.float32, config, trials, options.iterations, warmup=1)
    job.require_memory(2, torch.device("cpu"))

    probe = replace(job, trials=trials[:1], iterations=3)
    first = shaped_rows(functools.partial(measure_overlap, job=probe), options.rate)[0]
    balanced = 32 * max(1, round(shape.ffn_hidden * first["collective_us"] / first["gemm_us"] / 32))
    job = replace(job, shape=replace(shape, ffn_hidden=balanced))
    rows, table = (
        shaped_rows(functools.partial(measure_overlap, job=job), options.rate, options.out),
        overlap_table(job),
    )
    print(describe_origin(rows[0]), table.header(rows[0]), sep="\n")
    for row in rows:
        alone = f"  GEMM alone {row['gemm_us']:.0f} us, collective alone {row['collective_us']:.0f} us"
        print(table.line(row) + (alone if row["method"] == "none" else ""))


if __name__ == "__main__":
    parser = link_parser(__doc__, iterations=21)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--hidden", type=int, default=2048)
    run_script(compare, parser)
