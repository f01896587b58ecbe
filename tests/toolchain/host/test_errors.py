import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from helpers import import_source
from triton.compiler import CompilationError

import thinreduce as tr
from thinreduce.toolchain.host import build


@triton.jit
def scaled_dot_kernel(x_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    product = tl.dot_scaled(tl.load(x_ptr + at), None, "bf16", tl.load(x_ptr + at), None, "bf16")
    tl.store(x_ptr + at, product)


@triton.jit
def assembly_kernel(x_ptr):
    tl.store(x_ptr, tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, is_pure=True, pack=1))


@triton.jit
def ill_typed_kernel(x_ptr):
    tl.store(x_ptr + tl.arange(0, 3), 1)


@triton.jit(debug=True)
def talkative_kernel(x_ptr):
    x = tl.load(x_ptr + tl.arange(0, 2))
    tl.device_print("x", x)
    tl.device_assert(x >= 0, "x is negative")


def test_an_unsupported_op_names_itself_and_its_line():
    with pytest.raises(tr.UnsupportedOpError, match=r"tt\.dot_scaled\n.*test_errors\.py:\d+: product = tl\.dot"):
        tr.launch(scaled_dot_kernel, 1, torch.zeros(32, 32).bfloat16())
    with pytest.raises(tr.UnsupportedOpError, match="%smid"):
        tr.launch(assembly_kernel, 1, torch.zeros(1).int())


def test_triton_reports_its_own_errors():
    with pytest.raises(CompilationError, match="power of 2"):
        tr.launch(ill_typed_kernel, 1, torch.zeros(4))


def test_device_print_and_assert(capfd):
    tr.launch(talkative_kernel, 1, torch.tensor([1.5, 2]))
    assert "pid (0, 0, 0) x: 1.5 2" in capfd.readouterr().out
    with pytest.raises(AssertionError, match=r"x is negative\n.*test_errors\.py"):
        tr.launch(talkative_kernel, 1, torch.tensor([1, -2]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((len, 1, torch.zeros(1)), TypeError, "@triton.jit"),
        ((assembly_kernel, 1), TypeError, "x_ptr"),
        ((assembly_kernel, -1, torch.zeros(1)), ValueError, "grid"),
        ((assembly_kernel, 1, "text"), TypeError, "str"),
        ((assembly_kernel, 1, torch.zeros(1, device="meta")), ValueError, "meta"),
    ],
)
def test_bad_launches(arguments, error, message):
    with pytest.raises(error, match=message):
        tr.launch(*arguments)


def test_a_missing_compiler_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tr.ToolchainError, match="install gcc"):
        build.find_compiler()


def test_an_edited_kernel_is_recompiled(tmp_path):
    source = "import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(x):\n    tl.store(x, {})\n"
    for value in (1, 22):
        x = torch.zeros(1)
        tr.launch(import_source(tmp_path, "edited", source.format(value)).kernel, 1, x)
        assert x.item() == value


@pytest.mark.integration
def test_the_backend_leaves_triton_as_it_found_it():
    script = (
        "import triton, torch; before = dict(triton.backends.backends); import thinreduce as tr;"
        "tr.quantize(torch.ones(4)); assert triton.backends.backends == before;"
        "assert triton.runtime.driver._active is None"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ, timeout=120)
