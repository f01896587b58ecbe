"""No wait escapes the deadline or Ctrl-C: not for a stopped store, and not at the interpreter's exit."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from helpers import in_processes, outcome_of

import thinreduce as tr


def with_store_in_rank_0(rank):
    """Replaces the helper's group, whose store is a file, by one whose store rank 0 hosts."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = [probe.getsockname()[1]]
    dist.broadcast_object_list(port)
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port[0]}", rank=rank, world_size=2)
    dist.barrier()


@pytest.mark.parametrize(
    ("fate", "when", "ending"),
    [
        (signal.SIGKILL, "connecting", "CommTimeoutError"),
        (signal.SIGKILL, "calling", "CommTimeoutError"),
        (signal.SIGSTOP, "connecting", "KeyboardInterrupt"),
        pytest.param(signal.SIGSTOP, "connecting", "CommTimeoutError", marks=pytest.mark.integration),
        pytest.param(signal.SIGSTOP, "calling", "CommTimeoutError", marks=pytest.mark.integration),
        pytest.param(signal.SIGSTOP, "calling", "KeyboardInterrupt", marks=pytest.mark.integration),
        pytest.param(signal.SIGSTOP, "closing", "CommTimeoutError", marks=pytest.mark.integration),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_the_rank_that_hosts_the_store_dies_or_stops(fate, when, ending):
    def rank(index):
        with_store_in_rank_0(index)
        config = tr.CommConfig("int8", transport="process_group", timeout_s=1000 if "Keyboard" in ending else 2)
        x, comm = torch.ones(64).bfloat16(), None if when == "connecting" else tr.Communicator(config=config)
        if comm:
            comm.all_reduce(x)
        dist.barrier()
        if index == 0:
            time.sleep(0.1)  # Lets its part of the barrier leave.
            os.kill(os.getpid(), fate)
        time.sleep(0.5)
        if "Keyboard" in ending:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        steps = {"connecting": lambda: tr.Communicator(config=config), "calling": lambda: comm.all_reduce(x)}
        try:
            error = outcome_of(steps.get(when, lambda: comm.close()))
        except KeyboardInterrupt:
            return "KeyboardInterrupt"
        assert "store" in str(error)
        return type(error).__name__

    assert in_processes(rank, 2, timeout_s=60, killed=[0])[1] == ending


def exit_status(code):
    return subprocess.run([sys.executable, "-c", f"import torch, thinreduce as tr\n{code}"], timeout=100).returncode


@pytest.mark.integration
def test_a_rank_that_is_left_working_in_pytorch_does_not_crash_the_exit():
    code = """
def rank(comm):
    while comm.rank:
        torch.ones(300, 300) @ torch.ones(300, 300)
    raise KeyError
try:
    tr.run_ranks(rank, 3)
except KeyError:
    pass
"""
    assert exit_status(code) == 0


@pytest.mark.integration
@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
@pytest.mark.parametrize("waiter", ["", "threading.Thread(target=work.wait).start()"], ids=["alone", "awaited"])
def test_the_exit_does_not_wait_for_the_timeout_of_an_async_call(waiter, transport, tmp_path):
    code = f"""
import os, sys, threading, torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
parent_is_gone, held_by_parent = os.pipe()
rank = int(os.fork() > 0)
dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
comm = tr.Communicator(config=tr.CommConfig("int8", transport="{transport}", timeout_s=1000))
comm.all_reduce(x := torch.ones(64).bfloat16())
if rank == 0:
    os.close(held_by_parent)
    os.read(parent_is_gone, 1)
    os._exit(0)
work = comm.all_reduce(x, async_op=True)
{waiter}
sys.exit(7)
"""
    assert exit_status(code) == 7


def run_script(script, folder):
    command, environment = [sys.executable, "-c", script, folder / "store"], {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=100)


CLOSING_LATE = """
import atexit, os, sys
atexit.register(lambda: first.close())  # So it runs after the hooks of all imports.
import torch.distributed as dist, thinreduce as tr
store, rank = f"file://{sys.argv[1]}", int(os.fork() == 0)
dist.init_process_group("gloo", store, rank=rank, world_size=2)
first, second = (tr.Communicator(config=tr.CommConfig(transport="process_group", timeout_s=5)) for _ in range(2))

class Trainer:
    def __del__(self, comm=second, write=os.write):
        comm.close()
        write(1, b"closed ")

trainer = Trainer()
"""


@pytest.mark.integration
def test_closing_while_the_interpreter_exits(tmp_path):
    done = run_script(CLOSING_LATE, tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["closed"] * 2), done.stderr


GLOO_STILL_WORKING = """
import os, sys, threading, torch, torch.distributed as dist, thinreduce as tr
torch.set_num_threads(1)
rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
comm, store, has_begun = tr.Communicator(), dist.group.WORLD.get_group_store(), threading.Event()

def on_gloos_thread(_):
    has_begun.set()
    for _ in range(100):  # Like the freeing of a call's tensors, each asks for the GIL from C++.
        torch.ones(300, 300) @ torch.ones(300, 300)
    os.write(1, b"finished")

if rank == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(on_gloos_thread)
    store.set("has a callback", "")
    has_begun.wait()
else:
    store.wait(["has a callback"])
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


@pytest.mark.integration
def test_the_exit_waits_for_gloos_threads_which_a_communicator_keeps_alive(tmp_path):
    done = run_script(GLOO_STILL_WORKING, tmp_path)
    assert (done.returncode, done.stdout) == (0, "finished"), done.stderr


TWO_RANKS = """
import gc, os, sys, threading, time, weakref, torch, torch.distributed as dist, thinreduce as tr
torch.set_num_threads(1)
rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
comm, x = tr.Communicator(config=tr.CommConfig("int8", transport="process_group")), torch.ones(64)
comm.all_reduce(x)
"""


@pytest.mark.integration
def test_the_exit_waits_for_the_threads_that_free_a_dropped_communicator(tmp_path):
    script = """
def free_slowly():
    time.sleep(1)
    os.write(1, b"freed ")

from thinreduce.parallel.communicator import dispatcher_of
watch = weakref.ref(dispatcher_of(comm).transport.dependents()[0].receipts, lambda _: free_slowly())
dist.destroy_process_group()
del comm
gc.collect()
"""
    done = run_script(TWO_RANKS + script, tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["freed"] * 2), done.stderr


@pytest.mark.integration
@pytest.mark.parametrize("earlier", ["", "comm.all_reduce(x, async_op=True).wait()"], ids=["first", "second"])
def test_a_thread_that_outlives_the_main_one_can_leave_an_async_call(earlier, tmp_path):
    script = f"""
def train():
    threading.main_thread().join()
    time.sleep(rank)
    comm.all_reduce(x, async_op=True).then(lambda: os.write(1, b"summed "))

{earlier}
threading.Thread(target=train).start()
"""
    done = run_script(TWO_RANKS + script, tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["summed"] * 2), done.stderr


@pytest.mark.integration
def test_the_exit_waits_for_a_callback_that_outlasts_the_grace(tmp_path):
    script = """
from thinreduce.parallel.transport import cpu_queue
cpu_queue.EXIT_GRACE_S = 0.1
has_begun, store = threading.Event(), dist.group.WORLD.get_group_store()

def callback():
    has_begun.set()
    time.sleep(1)
    os.write(1, b"finished")

if rank == 0:
    comm.all_reduce(x, async_op=True).then(callback)
    store.set("has a callback", "")
    has_begun.wait()
else:
    store.wait(["has a callback"])
    comm.all_reduce(x)
"""
    done = run_script(TWO_RANKS + script, tmp_path)
    assert (done.returncode, done.stdout) == (0, "finished"), done.stderr


@pytest.mark.integration
@pytest.mark.parametrize(("links", "grace_s", "words"), [(5, 30, ["summed"] * 2), (10**9, 0.5, [])])
def test_the_exit_follows_calls_that_callbacks_issue_until_its_grace_ends(links, grace_s, words, tmp_path):
    script = f"""
from thinreduce.parallel.transport import cpu_queue
cpu_queue.EXIT_GRACE_S = {grace_s}

def issue(left):
    if not left:
        return os.write(1, b"summed ")
    for _ in range(100):
        torch.ones(300, 300) @ torch.ones(300, 300)
    comm.all_reduce(x, async_op=True).then(lambda: issue(left - 1))

# A callback that is set after its call has ended would run on this thread.
store = dist.group.WORLD.get_group_store()
if rank:
    store.wait(["has a callback"])
comm.all_reduce(x, async_op=True).then(lambda: issue({links}))
store.set("has a callback", "")
"""
    done = run_script(TWO_RANKS + script, tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, words), done.stderr
    assert "terminate called" not in done.stderr


@pytest.mark.integration
def test_a_dropped_communicator_whose_peer_is_stopped_gets_one_grace(tmp_path):
    script = """
import signal
from thinreduce.parallel.transport import exiting, worker
store = dist.group.WORLD.get_group_store()
if rank:
    store.set("pid", str(os.getpid()))
    os.kill(os.getpid(), signal.SIGSTOP)
peer, join_all, wait = int(store.get("pid")), exiting.join_all, worker.Job.wait
os.waitpid(peer, os.WUNTRACED)
del comm
gc.collect()

def say_if(has_run_out):
    os.write(1, b"ran_out " * has_run_out)

exiting.EXIT_GRACE_S = 2
exiting.join_all = lambda threads, seconds: (join_all(threads, seconds), say_if(any(t.is_alive() for t in threads)))
worker.Job.wait = lambda job, *seconds: (wait(job, *seconds), say_if(not job.is_done))
exiting._wait_for_gloo = lambda: (os.kill(peer, signal.SIGKILL), os._exit(0))  # The last of the hooks.
"""
    done = run_script(TWO_RANKS + script, tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["ran_out"]), done.stderr


FORKED_RANKS = """
import multiprocessing, os, sys, threading, time, torch, torch.distributed as dist, thinreduce as tr
from thinreduce.parallel.transport import cpu_queue

def chain(comm, x, rank):
    def issue(left):
        if not left:
            return os.write(1, b"summed ")
        time.sleep(0.1)
        comm.all_reduce(x, async_op=True).then(lambda: issue(left - 1))

    store = dist.group.WORLD.get_group_store()
    if rank:
        store.wait(["has a callback"])
    comm.all_reduce(x, async_op=True).then(lambda: issue(5))
    store.set("has a callback", "")

def thread(comm, x, rank):
    def train():
        for _ in range(60):
            comm.all_reduce(x, async_op=True).then(lambda: time.sleep(0.05))
            time.sleep(0.04)
        comm.synchronize()
        os.write(1, b"summed ")

    cpu_queue.EXIT_GRACE_S = 1
    comm.all_reduce(x, async_op=True).wait()
    threading.Thread(target=train).start()

def run(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    comm, x = tr.Communicator(config=tr.CommConfig("int8", transport="process_group")), torch.ones(64)
    comm.all_reduce(x)
    issuer(comm, x, rank)
"""


@pytest.mark.integration
@pytest.mark.parametrize("issuer", ["chain", "thread"])
def test_a_forked_child_of_multiprocessing_finishes_the_calls_that_outlive_its_main_thread(issuer, tmp_path):
    script = f"""
issuer = {issuer}
for rank in range(2):
    multiprocessing.get_context("fork").Process(target=run, args=(rank,)).start()
"""
    done = run_script(FORKED_RANKS + script, tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["summed"] * 2), done.stderr
    assert "Traceback" not in done.stderr
