"""Inline PTX means what it means on a GPU, or else it is an error."""

import pytest
import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.kernels.reference import reference_permute
from thinreduce.toolchain.emulate.decoding import decode
from thinreduce.toolchain.emulate.opcodes import Unsupported
from thinreduce.toolchain.ptx import parse_ptx


@triton.jit
def assembly_kernel(out_ptr, TEXT: tl.constexpr):
    threads = tl.arange(0, 128)
    operands = [threads, out_ptr.to(tl.int64)]
    tl.store(out_ptr + threads, tl.inline_asm_elementwise(TEXT, "=&r,r,l", operands, tl.int32, is_pure=False, pack=1))


def run(text):
    """The first threads' $0, which starts as the thread's number. `low` holds in the first two threads."""
    out = torch.zeros(256, dtype=torch.int32)
    text = f"{{ .reg .pred low, p; .reg .b32 a; mov.u32 $0, $1; setp.lt.u32 low, $1, 2; {text} }}"
    tr.emulate(lambda comm: tr.launch(assembly_kernel, 1, out, text), 1)
    return out[:3].tolist()


def store_in_a_loop(value):
    """The first two threads store `a` to one word twice. `value` computes it from the round, which is in $0."""
    store = "@low st.global.u32 [$2+512], a;"
    return f"mov.u32 $0, 0; again: {value} {store} add.u32 $0, $0, 1; setp.lt.u32 p, $0, 2; @p bra again;"


def jump_table(index):
    cases = "even: add.s32 $0, $0, 10; bra done; odd: add.s32 $0, $0, 20; done: bar.sync 0;"
    return f"{index} table: .branchtargets even, odd; brx.idx a, table; {cases}"


RESULTS = {
    jump_table("and.b32 a, $1, 1;"): [10, 21, 12],
    "ld.param.u32 a, [assembly_kernel_param_0+4]; mov.b64 {_, $0}, $2; sub.s32 $0, $0, a;": [0, 0, 0],
    "/* a comment */ add.s32 $0, $0, 5;": [5, 6, 7],
    "/*\n mov.u32 $0, 9;\n add.s32 $0, $0, 5;\n */": [0, 1, 2],
    "// not a comment's start: /*\n add.s32 $0, $0, 5; /* */": [5, 6, 7],
    "@ low add.s32 $0, $0, 5; @ ! low mov.u32 $0, 9;": [5, 6, 9],
    ".reg .v2 .b32 v; mov.v2.b32 v, {$1, 7}; mov.v2.b32 v, {v.y, v.x}; sub.s32 $0, v.x, v.y;": [7, 6, 5],
    "div.u32 a, 6, $1; setp.ne.u32 p, $1, 0; @p mov.u32 $0, a;": [0, 6, 3],
    "@!low bra done; shfl.sync.bfly.b32 $0, $1, 1, 31, 3; done: bar.sync 0;": [1, 0, 2],
    "@low bar.warp.sync 3; bar.sync 0;": [0, 1, 2],
    "setp.ge.u32 p, $1, 3; @p exit; bar.warp.sync -1;": [0, 1, 2],
    "setp.lt.u32 p, $1, 32; @p bra other; barrier.sync 1; bra done; other: barrier.sync 1; done:": [0, 1, 2],
}
FAULTS = {
    jump_table("and.b32 a, $1, 3;"): "out_of_bounds",
    "ld.param.u32 $0, [assembly_kernel_param_0+64];": "out_of_bounds",
    "div.s32 $0, 6, $1;": "undefined",
    "rem.u32 $0, 6, $1;": "undefined",
    "@low shfl.sync.bfly.b32 $0, $1, 2, 31, 3;": "undefined",
    "shr.u32 a, $1, 5; barrier.sync a;": "deadlock",
    "setp.lt.u32 p, $1, 32; @p barrier.sync 1; @!p barrier.sync 2;": "deadlock",
    "@low bar.warp.sync 7; bar.sync 0;": "deadlock",
    store_in_a_loop("setp.eq.u32 p, $0, 0; selp.u32 a, $1, 0, p;"): "collision",
    "@low st.global.u32 [$2+512], 0; setp.eq.u32 p, $1, 1; @p st.global.u32 [$2+512], 1;": "collision",
}


@pytest.mark.parametrize("text", RESULTS)
def test_a_result(text):
    assert run(text) == RESULTS[text]


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault(text):
    with pytest.raises(tr.CheckError) as caught:
        run(text)
    assert caught.value.kind == FAULTS[text]


@pytest.mark.parametrize("statement", [".unknown 1", "@@p add.s32 a, a, 1", "?"])
def test_a_statement_that_is_not_understood_cannot_be_executed(statement):
    (instruction,) = parse_ptx(f'.entry kernel()\n{{\n.pragma "nounroll";\n{statement};\n}}').instructions
    with pytest.raises(Unsupported):
        decode(instruction)


@triton.jit
def bounded_poll_kernel(x_ptr, rounds):
    total = 0
    for _ in range(rounds):
        total += tl.load(x_ptr, volatile=True)
    tl.store(x_ptr + 1, total)


def test_a_deadlock_report_states_the_limit_on_polls():
    with pytest.raises(tr.DeadlockError, match="would end by itself after more than 1000"):
        tr.emulate(lambda comm: tr.launch(bounded_poll_kernel, 1, torch.ones(2, dtype=torch.int32), 10**6), 1)


def test_the_reference_of_a_hop_to_oneself_is_a_copy():
    x = torch.randn(1, 256)
    assert torch.equal(reference_permute(x, [0], tr.CommConfig("int4"))[0], x[0])
