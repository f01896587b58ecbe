"""Comparisons and rank launchers shared by the tests."""

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import thinreduce as tr
from thinreduce.kernels import workspace_layout as layout
from thinreduce.parallel.communicator import dispatcher_of, gather_values

RELEASED_FILES = Path(__file__).with_name("released_files")  # One of each version of each format.
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(found, expected):
    """Equal to the last bit and the sign of zero. Any NaN matches any other."""
    found, expected = found.detach().cpu().contiguous(), expected.detach().cpu().contiguous()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    bits = _SAME_WIDTH[found.itemsize]
    differs = found.view(bits) != expected.view(bits)
    if found.is_floating_point():
        differs &= ~(found.float().isnan() & expected.float().isnan())
    if differs.any():
        at = int(differs.flatten().nonzero()[0])
        pair = found.flatten()[at].item(), expected.flatten()[at].item()
        raise AssertionError(f"{int(differs.sum())} elements differ; element {at} is {pair[0]}, not {pair[1]}")


def assert_within_bound(result, inputs, config, op="sum"):
    stacked = torch.stack(list(inputs)).double().cpu()
    exact = stacked.mean(0) if op == "avg" else stacked.sum(0)
    bound = tr.error_bound([x.cpu() for x in inputs], config, op)
    assert bound.isfinite().all(), "the bound is not finite, so it would allow any result"
    fits = exact.abs() + bound <= torch.finfo(result.dtype).max
    assert fits.any() or not fits.numel(), "every sum may overflow, so nothing would be compared"
    assert ((result.cpu().double() - exact).abs() <= bound)[fits].all()


def random_inputs(world_size, shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for _ in range(world_size)]


def all_reduce(inputs, config, op="sum", device="cpu"):
    """Reduces on one rank per input, checks every rank against the reference, and returns the result."""
    placed = [x.to(device, copy=True) for x in inputs]
    results = tr.run_ranks(lambda comm: comm.all_reduce(placed[comm.rank], op), len(inputs), device, config)
    expected = tr.reference_all_reduce(inputs, config, op)
    for result, after, before in zip(results, placed, inputs, strict=True):
        assert_same_bits(result, expected)
        assert_same_bits(after, before)
    return results[0].cpu()


def outcome_of(action):
    """What `action` returns or raises."""
    try:
        return action()
    except Exception as error:
        return error


@contextlib.contextmanager
def files_limited_to(size):
    """Stands in for a full disk. Python ignores the signal that comes with the error."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def import_source(folder, name, source):
    """Triton reads a kernel's source from its file, so generated kernels need one."""
    path = folder / f"{name}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def in_processes(fn, world_size, timeout_s=120, killed=(), backend="gloo", **settings):
    """Runs `fn(rank)` in forked processes that share a process group. Results must be plain Python values."""
    context = multiprocessing.get_context("fork")

    def child(rank, store, results):
        gc.freeze()  # Collecting a Gloo group of the parent's would close descriptors that the two share.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # Rebuilds the thread pool after the fork, before two of Gloo's threads race to.
        try:
            dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world_size, **settings)
            dist.barrier()
            results.send((fn(rank), None))
        except BaseException:
            results.send((None, traceback.format_exc()))

    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                ranks.append((context.Process(target=child, args=(rank, f"{folder}/store", sender)), receiver))
                ranks[-1][0].start()
                sender.close()
            deadline, results = time.monotonic() + timeout_s, []
            for rank, (_, receiver) in enumerate(ranks):
                assert rank in killed or receiver.poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs"
                result, failure = (None, None) if rank in killed else receiver.recv()
                assert failure is None, f"rank {rank} failed:\n{failure}"
                results.append(result)
            return results
        finally:
            for process, receiver in ranks:
                process.kill()
                process.join()
                receiver.close()


def torchrun(ranks, *command, cwd=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*launcher, *command], cwd=cwd, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def skip_to_call(comm, number):
    """Collective. It leaves the counters, and the signatures' tags, as that many calls would."""
    comm.synchronize()
    gather_values(comm, None)
    words = dispatcher_of(comm).transport.memory.workspaces[comm.rank]
    words[: layout.MAX_PROGRAMS.value] = number
    mailboxes = words[layout.MAILBOXES.value : layout.FLAGS.value].view(layout.MAX_RANKS.value, -1)
    mailboxes[:, : layout.NOTICE.value] = number % 2**layout.TAG_BITS.value
    comm.synchronize()
    gather_values(comm, None)


def uneven_inputs(sizes, row_shape=(), dtype=torch.bfloat16):
    """For an all-to-all in which rank r sends `sizes[r][s]` rows to rank s."""
    return [random_inputs(1, (sum(row), *row_shape), dtype, seed=rank)[0] for rank, row in enumerate(sizes)]


def all_to_all(comm, inputs, sizes, **options):
    """This rank's call, from everyone's inputs and sizes."""
    received = [row[comm.rank] for row in sizes]
    return comm.all_to_all(inputs[comm.rank].to(comm.device), received, sizes[comm.rank], **options)
