"""Mapping GPU memory, with a stand-in for PyTorch's rendezvous that makes the same calls on the group's store."""

import contextlib
import itertools
import os
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from helpers import in_processes, outcome_of
from torch._C._distributed_c10d import _resolve_process_group

import thinreduce as tr
from thinreduce.experiments.sweeps import baselines
from thinreduce.parallel.transport.rendezvous import ProcessRendezvous
from thinreduce.parallel.transport.workspace import allocate

GPU = torch.device("cuda", 0)


def pretend_to_have_gpus(before_barrier=lambda: None):
    """For a forked rank. Each mapped buffer is filled with the complement of its owner's global rank, never zero."""
    exchanges = itertools.count()  # PyTorch has one counter for all groups of the process.

    def rendezvous(tensor, group):
        group = _resolve_process_group(getattr(group, "group_name", group))
        store, number = dist.PrefixStore("CUDASymmetricMemory", group.get_group_store()), next(exchanges)
        store.set(f"{number}/{group.rank()}", str(dist.get_rank()))
        owners = [int(each) for each in store.multi_get([f"{number}/{rank}" for rank in range(group.size())])]
        before_barrier()
        if store.add(f"{(number := next(exchanges))}", 1) == group.size():
            store.set(f"{number}/done", "")
        store.wait([f"{number}/done"])
        return SimpleNamespace(
            buffer_ptrs=[tensor.data_ptr()] * group.size(),
            get_buffer=lambda rank, sizes, dtype, offset: torch.full(sizes, ~owners[rank], dtype=dtype),
            multicast_ptr=0,
        )

    symmetric_memory.empty = lambda size, dtype, device: torch.empty(size, dtype=dtype)
    symmetric_memory.get_backend = lambda device: "CUDA"
    symmetric_memory.rendezvous = rendezvous
    torch.cuda.device = lambda device: contextlib.nullcontext()


def mapped_ranks(group=None, island_size=None, timeout_s=20):
    rendezvous = ProcessRendezvous(group)
    memory = allocate(rendezvous, GPU, 1024, timeout_s, island_size or rendezvous.size)
    return [~int(workspace[0]) for workspace in memory.workspaces]


def test_the_world_maps_its_memory_after_a_subgroup_has():
    def rank(rank):
        pretend_to_have_gpus()
        pair = dist.new_group([1, 2])
        return mapped_ranks(pair) if rank else None, mapped_ranks()

    assert in_processes(rank, 3, 30) == [(None, [0, 1, 2]), ([1, 2], [0, 1, 2]), ([1, 2], [0, 1, 2])]


def test_islands_form_when_ranks_belong_to_different_numbers_of_groups():
    def rank(rank):
        pretend_to_have_gpus()
        dist.new_group([0])
        return mapped_ranks(island_size=2)

    assert in_processes(rank, 4, 30) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_a_rank_that_fails_in_the_rendezvous_gives_its_reason_to_all():
    def rank(rank):
        def import_handle():
            if rank == 1:
                raise RuntimeError("invalid device ordinal")

        pretend_to_have_gpus(import_handle)
        error = outcome_of(lambda: mapped_ranks(timeout_s=600))
        return type(error), "rank 1 could not map its peers' memory: invalid device ordinal" in str(error)

    assert in_processes(rank, 2, 30) == [(tr.CommSetupError, True)] * 2


def test_a_rank_that_dies_in_the_rendezvous_is_named():
    def rank(rank):
        pretend_to_have_gpus(lambda: rank and os._exit(0))
        error = outcome_of(lambda: mapped_ranks(timeout_s=600))
        return type(error), error.ranks

    assert in_processes(rank, 2, 30, killed=[1])[0] == (tr.CommTimeoutError, (1,))


def test_ranks_that_would_not_find_each_others_sockets_do_not_start_a_rendezvous(tmp_path):
    def rank(rank):
        pretend_to_have_gpus(lambda: time.sleep(600))
        os.environ["TMPDIR"] = str(tmp_path / str(rank))
        error = outcome_of(mapped_ranks)
        return type(error), "TMPDIR" in str(error)

    assert in_processes(rank, 2, 30) == [(tr.CommSetupError, True)] * 2


class OnGpu(torch.Tensor):
    is_cuda = True


def test_symmetric_memory_baselines_are_skipped_where_ranks_cannot_share_memory():
    def rank(rank):
        def refuse():
            raise RuntimeError("no handle type is supported")

        def one_shot(transport, before_barrier):
            pretend_to_have_gpus(before_barrier)
            with tr.Communicator(device="cpu", config=tr.CommConfig(transport=transport)) as comm:
                x = torch.ones(64).as_subclass(OnGpu)
                found = baselines.library_baselines(comm, x, "sum", "all_reduce")["torch_one_shot"]
            return found if isinstance(found, str) else "runs"

        return [one_shot("process_group", refuse), one_shot("auto", refuse), one_shot("auto", lambda: None)]

    for outcomes in in_processes(rank, 2, 60):
        for outcome, expected in zip(outcomes, ["is process_group", "no handle type", "runs"], strict=True):
            assert expected in outcome
