"""Whole kernels of the kinds that people publish, on the CPU backend, under the checker and on the emulator."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

import thinreduce as tr

pytestmark = pytest.mark.integration
RUNS = {"cpu": tr.run_ranks, "check": tr.check, "emulate": functools.partial(tr.emulate, arch=80)}


@pytest.fixture(params=RUNS)
def launch(request):
    return lambda *args, **kwargs: RUNS[request.param](lambda comm: tr.launch(*args, **kwargs), 1)


@triton.heuristics({"SCALE": lambda args: args["WIDTH"] ** -0.5})
@triton.jit
def causal_attention_kernel(q, k, v, out, WIDTH: tl.constexpr, SCALE: tl.constexpr):
    head, first = tl.program_id(1), 32 * tl.program_id(0)
    queries, tile = q.load([head, first, 0]).reshape(32, WIDTH), tl.arange(0, 32)
    peak, weight, total = (
        tl.full((32,), -float("inf"), tl.float32),
        tl.zeros((32,), tl.float32),
        tl.zeros((32, WIDTH), tl.float32),
    )
    for start in tl.range(0, first + 32, 32, num_stages=2):
        scores = SCALE * tl.dot(queries, k.load([head, start, 0]).reshape(32, WIDTH).T)
        scores = tl.where(start + tile[None, :] <= first + tile[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        powers, decay, peak = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak), new_peak
        weight = weight * decay + tl.sum(powers, 1)
        total = tl.dot(powers.to(tl.float16), v.load([head, start, 0]).reshape(32, WIDTH), total * decay[:, None])
    out.store([head, first, 0], (total / weight[:, None]).reshape(1, 32, WIDTH))


def test_attention(launch):
    (q, k, v), out = torch.randn(3, 2, 45, 16).half(), torch.zeros(2, 45, 16)
    descriptors = [TensorDescriptor.from_tensor(each, [1, 32, 16]) for each in (q, k, v, out)]
    launch(causal_attention_kernel, (2, 2), *descriptors, WIDTH=16, num_warps=2)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    # The weights are rounded to fp16.
    torch.testing.assert_close(out, expected, rtol=0, atol=2**-11 * v.abs().max().item())


@triton.jit
def locked_norm_kernel(x_ptr, sums_ptr, lock_ptr, n):
    """Adds up the normalized rows, as a layer norm's backward pass does."""
    at = tl.arange(0, 128)
    x = tl.load(x_ptr + tl.program_id(0) * n + at, mask=at < n, other=0)
    centred = tl.where(at < n, x - tl.sum(x) / n, 0)
    normalized = centred * tl.rsqrt(tl.sum(centred * centred) / n)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.debug_barrier()
    tl.store(sums_ptr + at, tl.load(sums_ptr + at, mask=at < n) + normalized, mask=at < n)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


def test_a_sum_under_a_lock(launch):
    x, sums = torch.randn(5, 100), torch.zeros(100)
    launch(locked_norm_kernel, 5, x, sums, torch.zeros(1, dtype=torch.int32), 100)
    torch.testing.assert_close(sums, torch.nn.functional.layer_norm(x, (100,), eps=0).sum(0))


@triton.jit
def collatz(n):
    if n % 2 == 0:
        return n // 2
    else:
        return 3 * n + 1


@triton.jit
def count_kernel(x_ptr, counts_ptr, waves_ptr):
    gdc_wait()
    half = tl.arange(0, 16)
    x = tl.cat(tl.load(x_ptr + half), tl.load(x_ptr + 16 + half), can_reorder=True)
    gdc_launch_dependents()
    tl.store(counts_ptr + tl.arange(0, 32), tl.histogram(tl.map_elementwise(collatz, x), 32, mask=x != 3))
    tl.store(waves_ptr + half, tl.sin(10.0 * half))


@pytest.mark.filterwarnings("ignore:tl.cat")
@pytest.mark.parametrize("run", [tr.run_ranks, tr.emulate])
def test_less_common_ops(run):
    x, counts, waves = torch.randint(10, (32,)).int(), torch.zeros(32).int(), torch.zeros(16)
    run(lambda comm: tr.launch(count_kernel, 1, x, counts, waves, launch_pdl=True), 1)
    assert counts.tolist() == torch.where(x % 2 == 0, x // 2, 3 * x + 1)[x != 3].bincount(minlength=32).tolist()
    torch.testing.assert_close(waves, (10 * torch.arange(16.0)).sin())


@triton.jit
def transpose_kernel(x_ptr, out_ptr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out_ptr + at, tl.load(x_ptr + at).T)


def test_the_emulator_passes_over_a_config_that_it_cannot_run():
    kernel = triton.autotune([triton.Config({"SIZE": 32}, num_ctas=ctas) for ctas in (2, 1)], [])(transpose_kernel)
    x, out = torch.randn(2, 32, 32)
    tr.emulate(lambda comm: tr.launch(kernel, 1, x, out), 1)
    assert torch.equal(out, x.T) and kernel.best_config.num_ctas == 1
