import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, threading
from thinreduce.parallel.transport.async_errors import check_at_exit

def check():
    raise RuntimeError("the" + " failure")

log = open(sys.argv[1], "w")
atexit.register(log.write, "an exit hook ran")
threading.Timer(0.5, check_at_exit, [check]).start()  # A thread that outlives the main one.
"""


@pytest.mark.integration
def test_an_unseen_failure_changes_the_exit_status_and_loses_nothing(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "log"], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 1 and "RuntimeError: the failure" in done.stderr
    assert (tmp_path / "log").read_text() == "an exit hook ran"
