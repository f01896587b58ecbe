"""The kernel cache survives corrupt entries, stopped processes and a full disk."""

import errno
import fcntl
import multiprocessing
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from helpers import files_limited_to

import thinreduce as tr
from thinreduce.toolchain.gpu import compile_for_gpu
from thinreduce.toolchain.host import build
from thinreduce.toolchain.specialization import specialize

CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "one digit": lambda path: path.write_bytes(path.read_bytes().replace(b"4", b"5", 1)),
    "other json": lambda path: path.write_text("[1]"),
    "gone": Path.unlink,
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load(builds, while_building=lambda: None):
    def generate():
        builds.append(None)
        while_building()
        return "int answer(void) { return 42; }", {"frame_bytes": 64}

    library, notes = build.load_library("test", generate)
    return library.answer(), notes["frame_bytes"]


@triton.jit
def store_kernel(x_ptr):
    tl.store(x_ptr, 4)


def compile_store():
    return compile_for_gpu(specialize(store_kernel, [torch.zeros(1)]), 90)


@pytest.mark.parametrize("name", ["host.so", "host.json"])
def test_a_corrupt_library_is_built_again(cache, name):
    load(builds := [])
    (path,) = cache.glob(f"*/{name}")
    for count, corrupt in enumerate(CORRUPTIONS.values(), start=2):
        shutil.copy(path, path.with_name("copy")).replace(path)  # The loaded library stays whole.
        corrupt(path)
        assert load(builds) == load(builds) == (42, 64) and len(builds) == count


@pytest.mark.parametrize("name", ["*.cubin", "*.ptx", "store_kernel.json", "__grp__*", "*.sha256"])
def test_a_corrupt_gpu_kernel_is_compiled_again(name):
    whole = latest = compile_store()
    for corrupt in CORRUPTIONS.values():
        corrupt(*Path(latest.metadata_group["store_kernel.json"]).parent.glob(name))
        latest = compile_store()
        assert (latest.asm, latest.metadata.num_warps) == (whole.asm, 4)
    assert not compile_store().src.was_lowered


def test_a_lock_whose_holder_is_stopped_is_not_waited_for_long(cache, monkeypatch):
    monkeypatch.setattr(build, "_LOCK_WAIT_S", 0.1)
    load(builds := [])
    (notes,) = cache.glob("*/host.json")
    descriptor = os.open(notes.parent, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    notes.unlink()
    assert load(builds) == (42, 64) and len(builds) == 2
    os.close(descriptor)


def test_a_slow_holder_builds_for_everyone():
    builds, started = [], threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(load, builds, lambda: (started.set(), time.sleep(1.3)))
        assert started.wait(60)
        assert load(builds) == first.result() and len(builds) == 1


def test_a_process_forked_during_a_build_does_not_keep_the_lock(cache):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    load([], child.start)
    descriptor = os.open(next(cache.glob("*/host.json")).parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)
        child.kill()
        child.join()


@pytest.mark.parametrize("compile_kernel", [lambda: load([]), compile_store], ids=["cpu", "gpu"])
def test_a_cache_that_cannot_be_written_is_named(cache, compile_kernel):
    with pytest.raises(tr.ToolchainError, match=f"{cache} .*File too large.*TRITON_CACHE_DIR"), files_limited_to(100):
        compile_kernel()
    shutil.rmtree(cache)
    cache.touch()
    with pytest.raises(tr.ToolchainError, match=f"{cache} .*Not a directory.*TRITON_CACHE_DIR"):
        compile_kernel()


def test_a_disk_that_fills_under_the_compiler_is_named(cache, monkeypatch):
    load([])  # From here on, the compiler is asked only to build.
    shutil.rmtree(cache)
    monkeypatch.setenv("CC", f"sh -c 'echo ld: {os.strerror(errno.ENOSPC)} >&2; exit 1'")
    with pytest.raises(tr.ToolchainError, match=f"{cache} .*No space left on device.*free some space"):
        load([])
    assert [path.name for path in cache.glob("*/*")] == ["host.c"]


def test_the_key_follows_the_code_that_makes_a_library_and_no_other(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(build.__file__).parents[1], tmp_path / "toolchain")
    monkeypatch.setattr(build, "_HERE", copy / "host")
    sources, keyed = [path for path in copy.rglob("*") if path.suffix in (".py", ".c", ".h")], set()
    for path in sources:
        before = build._toolchain_key.__wrapped__()
        path.write_text(path.read_text() + "\n")
        if build._toolchain_key.__wrapped__() != before:
            keyed.add(path)
    host = {path for path in sources if path.parent.name == "host"}
    imported = {copy / f"{name}.py" for path in host for name in re.findall(r"from \.\.(\w+) import", path.read_text())}
    assert keyed == host | imported
