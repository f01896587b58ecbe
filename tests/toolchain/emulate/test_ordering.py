"""Which releases, acquires, fences and barriers order two accesses."""

import pytest
import torch
import triton
import triton.language as tl

import thinreduce as tr

both_tools = pytest.mark.parametrize("run", [tr.check, tr.emulate], ids=["check", "emulate"])


@triton.jit
def message_kernel(data_ptr, flag_ptr, WRITES: tl.constexpr, SIGNALS: tl.constexpr):
    if WRITES:
        tl.store(data_ptr, 7)
        tl.debug_barrier()
    if SIGNALS:
        tl.atomic_xchg(flag_ptr, 1, sem="relaxed", scope="sys")
    if not WRITES and not SIGNALS:
        while tl.atomic_add(flag_ptr, 0, sem="acquire", scope="sys") == 0:
            pass
        tl.debug_barrier()
        tl.store(data_ptr, 8)


@both_tools
def test_a_relaxed_write_publishes_earlier_launches_but_not_its_own(run):
    def send(*launches):
        data, flag = torch.zeros(2, 4, dtype=torch.int32)
        steps = launches, [(False, False)]
        run(lambda comm: [tr.launch(message_kernel, 1, data, flag, *step) for step in steps[comm.rank]], 2)

    send((True, False), (False, True))
    with pytest.raises(tr.RaceError, match="Relaxed signal"):
        send((True, True))


@triton.jit
def script_kernel(data_ptr, flag_ptr, TEXT: tl.constexpr):
    operands = [data_ptr.to(tl.int64), flag_ptr.to(tl.int64)]
    tl.inline_asm_elementwise(TEXT, "=r,l,l", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def two_programs_kernel(data_ptr, flag_ptr, FIRST: tl.constexpr, SECOND: tl.constexpr):
    if tl.program_id(0) == 0:
        script_kernel(data_ptr, flag_ptr, FIRST)
    else:
        script_kernel(data_ptr, flag_ptr, SECOND)


def script(text):
    """The predicate tN holds in thread N, and `own` is the address of each thread's own flag."""
    predicates = "".join(f".reg .pred t{each}; setp.eq.u32 t{each}, v, {each};" for each in (0, 1, 32))
    start = f".reg .b32 v; .reg .b64 own; mov.u32 v, %tid.x; {predicates} mad.wide.u32 own, v, 4, $2;"
    return f"{{ {start} mov.u32 v, 1; mov.u32 $0, 0; {text} }}"


def write(thread=0):
    return f"@t{thread} st.global.u32 [$1], v;"


def signal(order, scope="sys"):
    return f"@t0 st.{order}.{scope}.global.u32 [$2], v;"


def wait(order, thread=0, flag="$2"):
    poll = f"ld.{order}.sys.global.u32 $0, [{flag}]; setp.eq.u32 p, $0, 0; @p bra again;"
    return f"{{ .reg .pred p; @!t{thread} bra done; again: {poll} done: }}"


def read(thread=0):
    return f"@t{thread} ld.global.u32 v, [$1];"


SEND, RECEIVE, SYNC_WARP = write() + signal("release"), wait("acquire") + read(), "bar.warp.sync -1;"
# Rank 0's script and rank 1's.
ORDERED = {
    "fences": (f"{write()} fence.release.sys; {signal('relaxed')}", f"{wait('relaxed')} fence.acquire.sys; {read()}"),
    "a store after the fence": (f"{write()} membar.sys; @t0 st.global.u32 [$1+4], v; {signal('relaxed')}", RECEIVE),
    "warp barriers": (write(1) + SYNC_WARP + signal("release"), wait("acquire") + SYNC_WARP + read(1)),
    "two warps": (SEND + wait("acquire", 32) + read(32), ""),
    "two warps and a rank": (
        f"{SEND} {wait('acquire', 32)} @t32 st.release.sys.global.u32 [$2+4], v;",
        wait("acquire", flag="$2+4") + read(),
    ),
}
UNORDERED = {
    "the receiver's scope": (SEND, f"{wait('relaxed')} membar.gl; {read()}"),
    "the sender's scope": (f"{write()} membar.gl; {signal('relaxed')}", RECEIVE),
    "the receiver's direction": (SEND, f"{wait('relaxed')} fence.release.sys; {read()}"),
    "the sender's direction": (f"{write()} fence.acquire.sys; {signal('relaxed')}", RECEIVE),
    "the receiver's thread": (SEND, f"{wait('relaxed')} {SYNC_WARP} @t1 membar.sys; bar.sync 0; {read()}"),
    "the sender's thread": (f"{write()} bar.sync 0; @t32 membar.sys; {signal('relaxed')}", RECEIVE),
    "a write after the fence": (f"membar.sys; {write()} {signal('relaxed')}", RECEIVE),
    "another thread's flag": (f"{write(1)} st.release.sys.global.u32 [own], v;", RECEIVE),
    "another warp's barrier": (write(32) + SYNC_WARP + signal("release"), RECEIVE),
    "other lanes' barrier": (f"{write(1)} @t0 bar.warp.sync 1; {read()}", ""),
    "two warps, relaxed": (write() + signal("relaxed") + wait("acquire", 32) + read(32), ""),
}


def run_scripts(scripts, seed):
    data, flags = torch.zeros(2, 128, dtype=torch.int32)
    tr.emulate(lambda comm: tr.launch(script_kernel, 1, data, flags, script(scripts[comm.rank])), 2, seed=seed)


@pytest.mark.parametrize("case", ORDERED)
def test_ordered_accesses_are_clean(case):
    for seed in (0, 1):
        run_scripts(ORDERED[case], seed)


@pytest.mark.parametrize("case", UNORDERED)
def test_unordered_accesses_are_reported(case):
    for seed in (0, 1):
        with pytest.raises(tr.RaceError, match="data_ptr, bytes 0 to 4"):
            run_scripts(UNORDERED[case], seed)


def test_programs_of_one_rank_need_fences_of_gpu_scope():
    def run(fence):
        scripts = script(write() + fence + signal("relaxed")), script(wait("relaxed") + fence + read())
        tr.emulate(lambda comm: tr.launch(two_programs_kernel, 2, *torch.zeros(2, 4, dtype=torch.int32), *scripts), 1)

    run("membar.gl;")
    with pytest.raises(tr.RaceError, match="data_ptr, bytes 0 to 4"):
        run("membar.cta;")


@triton.jit
def histogram_kernel(out_ptr):
    tl.atomic_add(out_ptr + tl.arange(0, 32) % 4, 1.0, sem="relaxed")


def test_the_first_guess_of_a_compare_and_swap_loop_is_no_race():
    out = torch.zeros(4).bfloat16()
    tr.emulate(lambda comm: tr.launch(histogram_kernel, 2, out), 1, arch=80)
    assert out.tolist() == [16] * 4
