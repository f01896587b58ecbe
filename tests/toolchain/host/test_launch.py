"""What `kernel[grid](...)` takes besides a kernel's own arguments."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure

import thinreduce as tr
from thinreduce.toolchain import launcher


@triton.jit
def mark_kernel(x_ptr, n, BLOCK: tl.constexpr = 16, num_warps: tl.constexpr = 4):
    """Adds 100 * BLOCK + num_warps, which shows both the config and how often it ran."""
    tl.static_assert(BLOCK <= 16)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(x_ptr + at, 100 * BLOCK + num_warps, mask=at < n, sem="relaxed")


def marks(kernel, **keywords):
    x = torch.zeros(40, dtype=torch.int32)
    tr.launch(kernel, lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),), x, 40, **keywords)
    return set(x.tolist())


def tuned(*blocks, kernel=mark_kernel, **keywords):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], ["n"], **keywords)(kernel)


def test_a_grid_function_sees_arguments_and_defaults():
    assert marks(mark_kernel) == {1604}


def test_a_grid_may_hold_other_kinds_of_integer():
    tr.launch(mark_kernel, (np.int64(2), torch.tensor(1)), x := torch.zeros(40, dtype=torch.int32), 40)
    assert x.count_nonzero() == 32


def test_an_option_is_also_passed_to_a_parameter_of_its_name():
    assert marks(mark_kernel, num_warps=8, num_stages=2, num_ctas=1, launch_pdl=True) == {1608}


@triton.jit
def named_like_options_kernel(num_warps, debug):
    tl.store(debug + tl.arange(0, 2), num_warps)


def test_parameters_that_only_share_the_name_of_an_option():
    tr.launch(named_like_options_kernel, 1, 7, debug=(x := torch.zeros(2)), num_warps=2)
    assert x.tolist() == [7, 7]


def test_options_reach_the_compiler_for_a_gpu(monkeypatch):
    asked = []
    monkeypatch.setattr(launcher, "load", lambda variant, device: asked.append(variant.options()) or mock.Mock())
    config = triton.Config({"BLOCK": 16}, num_warps=2, num_stages=5, maxnreg=64)
    marks(triton.autotune([config], [])(mark_kernel), enable_fp_fusion=True)
    assert asked[0].items() >= {"num_warps": 2, "num_stages": 5, "maxnreg": 64, "enable_fp_fusion": True}.items()


def test_heuristics_see_the_config_and_each_other():
    values = {"n": lambda args: args["n"] - args["BLOCK"], "num_warps": lambda args: args["n"] // 3}
    kernel = tuned(16, 8, kernel=triton.heuristics(values)(mark_kernel))
    tr.launch(kernel, 3, x := torch.zeros(40, dtype=torch.int32), n=40)
    assert x.tolist() == [1608] * 24 + [0] * 16


@pytest.mark.parametrize("run", [tr.run_ranks, tr.check])
def test_every_rank_runs_the_first_config_that_compiles_once(run):
    kernel = tuned(32, 8, 16)
    assert run(lambda comm: [marks(kernel), marks(kernel)], 3) == [[{804}, {804}]] * 3
    assert kernel.best_config.kwargs == {"BLOCK": 8}


def test_pruning_and_the_model_rank_the_configs():
    def prune(configs, named, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] * 10 > named["n"]]

    assert marks(tuned(4, 16, 8, prune_configs_by={"early_config_prune": prune})) == {1604}
    ranking = {"early_config_prune": prune, "perf_model": lambda BLOCK, **others: BLOCK}
    assert marks(tuned(4, 16, 8, prune_configs_by=ranking)) == {804}


@pytest.mark.parametrize(
    ("kernel", "keywords", "error", "message"),
    [
        (tuned(32, 64), {}, CompileTimeAssertionFailure, "first of 2 configs"),
        (tuned(8, 16), {"BLOCK": 8}, TypeError, "triton.autotune sets BLOCK"),
        (tuned(8, 16, prune_configs_by={"early_config_prune": lambda *_: []}), {}, ValueError, "left no config"),
        (mark_kernel, {"num_stage": 2}, TypeError, "num_stage"),
        (mark_kernel, {"num_stages": "two"}, ValueError, "num_stages must be an integer of at least 0"),
        (mark_kernel, {"num_ctas": 0}, ValueError, "num_ctas must be an integer of at least 1"),
        (mark_kernel, {"ir_override": "mine.ptx"}, ValueError, "ir_override"),
    ],
)
def test_bad_launches(kernel, keywords, error, message):
    with pytest.raises(error, match=message):
        marks(kernel, **keywords)


def test_a_reinterpreted_tensor():
    x = torch.zeros(16)
    tr.check(lambda comm: tr.launch(mark_kernel, 1, triton.reinterpret(x, tl.int32), 16), 1)
    assert x.view(torch.int32).tolist() == [1604] * 16
