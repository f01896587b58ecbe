"""Ranks that are processes."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from thinreduce.experiments.harness.processes import run_program, start_ranks

PROGRAM = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
print(*sys.argv[1:], total.item(), __name__, "thinreduce.parallel.transport.exiting" in sys.modules)
"""


def test_forked_ranks_yield_raise_and_take_their_children_with_them():
    def task(comm):
        child = subprocess.Popen(["sleep", "100"])
        yield comm.rank, child.pid
        child.wait()
        raise KeyError(comm.rank)

    with start_ranks(task, 2, "cpu", fork=True) as ranks:
        numbers, children = zip(*map(next, ranks), strict=True)
        os.kill(children[1], signal.SIGKILL)
        with pytest.raises(KeyError, match="1"):
            next(ranks[1])
    assert numbers == (0, 1)
    deadline = time.monotonic() + 10
    while any(map(is_sleeping, children)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_sleeping(pid):
    try:
        return b"sleep" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


@pytest.mark.integration
def test_a_program_runs_as_under_torchrun(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    assert run_program([str(script), "sum"], 2) == "sum 3 __main__ True\n"
    script.write_text("import os, time; os._exit(7) if os.environ['RANK'] == '1' else time.sleep(500)")
    with pytest.raises(RuntimeError, match="rank 1 failed with exit status 7"):
        run_program([str(script)], 2)
