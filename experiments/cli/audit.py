"""`thinreduce audit`."""

import argparse
from typing import Any

from ...kernels.launch.audit import audit, audit_kernel
from ...toolchain.audit.report import ARCHITECTURES, AuditReport
from ..harness.arguments import parse_dtype
from .flags import add_config_flags, architecture_list, as_config_fields, comma_list, configs_from, load_objects


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "a Codec, Algorithm or CommConfig, or a tuple of a kernel and its arguments (default: the default config)"
    add("target", nargs="?", metavar="FILE.py:NAME", help=what)
    add("--arch", type=architecture_list, default=ARCHITECTURES, metavar="A,B", help=f"default: {ARCHITECTURES}")
    add("-d", "--dtype", type=comma_list(str), default=["bf16"], metavar="A,B", help="bf16 (default), fp16, fp32")
    add("--ranks", type=int, default=8, help="default: 8")
    add_config_flags(parser)


def run(target: str | None, arch: list[int], dtype: list[str], ranks: int, **flags: Any) -> int:
    given = load_objects(target)[0] if target else None
    if isinstance(given, tuple) and given and hasattr(given[0], "fn"):
        return _show(audit_kernel(*given, architectures=arch))
    fields = as_config_fields(given)
    if target and not fields:
        raise ValueError(f"{target} must be a Codec, an Algorithm, a CommConfig, or a tuple (kernel, *arguments)")
    dtypes = [parse_dtype(name) for name in dtype]
    configs = configs_from(fields | {name: v for name, v in flags.items() if v})
    return max(
        _show(audit(config, dtype=each, world_size=ranks, architectures=arch)) for config in configs for each in dtypes
    )


def _show(report: AuditReport) -> int:
    print(report, end="\n\n", flush=True)
    return 0 if report.ok else 1
