"""Models hold communicators, so whatever copies or saves a model does so to its communicator."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits, in_processes, random_inputs

import thinreduce as tr

CONFIG = tr.CommConfig("int8", timeout_s=30)


def test_a_copy_is_the_same_connection():
    assert all(tr.run_ranks(lambda comm: copy.deepcopy([comm])[0] is copy.copy(comm) is comm, 2))


def test_a_loaded_communicator_connects_at_its_first_call():
    inputs = random_inputs(2, 1000)

    def rank_main(rank):
        with tr.Communicator(config=CONFIG) as original:
            saved = pickle.dumps(original)
        if rank == 0:  # None of this may wait for the peer.
            with pickle.loads(pickle.dumps(pickle.loads(saved))) as unused:
                assert (unused.rank, unused.world_size, unused.config) == (0, 2, CONFIG)
            with pytest.raises(tr.CommError, match="closed"):
                unused.all_reduce(inputs[0])
        with pickle.loads(saved) as comm:
            assert_same_bits(tr.all_reduce(inputs[rank], comm), tr.reference_all_reduce(inputs, CONFIG))
        dist.destroy_process_group()
        with pytest.raises(tr.CommSetupError, match=r"saved with the ranks \[0, 1\]"):
            pickle.loads(saved).all_reduce(inputs[rank])

    in_processes(rank_main, 2)


def test_threads_cannot_connect_again():
    loaded = pickle.loads(tr.run_ranks(pickle.dumps, 2)[0])
    with pytest.raises(tr.CommSetupError, match="only if its ranks were processes"):
        loaded.all_reduce(torch.ones(4))


def test_an_exception_in_a_loaded_communicators_block_connects_nothing():
    saved = tr.run_ranks(pickle.dumps, 1)[0]
    with pytest.raises(KeyError), pickle.loads(saved):
        raise KeyError
