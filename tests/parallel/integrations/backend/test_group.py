"""The backend under `torch.distributed`'s own functions. Quantized results must equal the references bit for bit."""

import datetime
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from helpers import assert_same_bits, in_processes, random_inputs
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.distributed.fsdp import fully_shard

import thinreduce as tr
from thinreduce.configs.backend import policy_of
from thinreduce.parallel.integrations.backend import registration
from thinreduce.parallel.transport.threads import in_background

DEFAULT, INT8 = tr.CommConfig("fp8_e4m3"), tr.CommConfig("int8")
SMALL = tr.BackendOptions(INT8, min_bytes="4K")
SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG
# These are the names of torch 2.11, which later releases keep.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")


def on_two_ranks(fn, options=SMALL, **settings):
    return in_processes(fn, 2, backend="thinreduce", pg_options=options, **settings)


def summed(x, op=SUM, group=None):
    dist.all_reduce(x := x.clone(), op, group)
    return x


def floats(*shape, seed=0):
    return random_inputs(2, shape, torch.float32, seed)


def test_default_options_quantize_only_large_sums_of_floats():
    def rank_main(rank):
        large, plain = floats(2**18), dist.new_group(backend="gloo")
        assert dist.get_backend() == "thinreduce"
        assert_same_bits(summed(large[rank]), tr.reference_all_reduce(large, DEFAULT))
        report = tr.backend_report()
        (row,) = report.rows
        assert (row.ranks, row.collective, row.codec, row.calls) == ((0, 1), "all_reduce", "fp8_e4m3", 1)
        assert (row.exact_bytes, row.sent_bytes) == (2**20, tr.quantize(large[0], DEFAULT).nbytes)
        assert report.saved_bytes == row.exact_bytes - row.sent_bytes and "1 calls quantized" in str(report)

        x = large[rank]
        others = [x[1:], x.half(), x.double(), (x * 1e6).int(), x > 0, x[0]]
        for each, op in [*((each, SUM) for each in others), (x, dist.ReduceOp.MAX), (x, dist.ReduceOp.PRODUCT)]:
            assert_same_bits(summed(each, op), summed(each, op, plain))
        assert torch.equal(summed(x.to_sparse()).to_dense(), sum(large))
        dist.all_gather_into_tensor(gathered := torch.empty(2**19), x)
        assert_same_bits(gathered, torch.cat(large))
        dist.all_to_all_single(exchanged := torch.empty(2**18), x)
        assert_same_bits(exchanged, torch.cat([each.chunk(2)[rank] for each in large]))
        dist.broadcast(sent := x.clone(), 1)
        assert_same_bits(sent, large[1])
        dist.all_gather_object(objects := [None, None], rank)
        assert objects == [0, 1] and tr.backend_report().quantized_calls == 1

    on_two_ranks(rank_main, tr.BackendOptions())


def test_complex_sums_stay_exact():
    def rank_main(rank):
        inputs = [torch.view_as_complex(each) for each in floats(4096, 2)]
        for mode in (False, True):
            with torch.inference_mode(mode):
                assert torch.equal(summed(inputs[rank]), sum(inputs))

    on_two_ranks(rank_main)


@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
@pytest.mark.integration
def test_every_form_of_a_sum(transport):
    def rank_main(rank):
        inputs, world = floats(64, 50), dist.group.WORLD
        x, expected = inputs[rank], tr.reference_all_reduce(inputs, INT8)
        shard = tr.reference_reduce_scatter(inputs, INT8)[rank]
        assert_same_bits(summed(x, AVG), tr.reference_all_reduce(inputs, INT8, "avg"))
        dist.all_reduce(parameter := torch.nn.Parameter(x.clone()))
        assert_same_bits(parameter, expected)
        # Ranks need not agree on strides.
        dist.all_reduce(y := x.T.contiguous().T if rank else x.clone())
        assert_same_bits(y, expected)
        assert y._version == 0
        work = dist.all_reduce(y := x.clone(), async_op=True)
        assert_same_bits(work.get_future().wait()[0], expected)
        assert work.wait() and work.is_completed() and work.result()[0] is y
        assert_same_bits(functional.all_reduce(x, "sum", world).wait(), expected)

        dist.reduce_scatter_tensor(out := torch.empty(32, 50), x)
        assert_same_bits(out, shard)
        dist.reduce_scatter_tensor(out := (y := x.clone()).chunk(2)[rank], y)
        assert_same_bits(out, shard)
        dist.reduce_scatter(out := torch.empty(32, 50), list(x.chunk(2)), async_op=True).wait()
        assert_same_bits(out, shard)
        assert_same_bits(functional.reduce_scatter_tensor(x, "sum", 0, world).wait(), shard)

        loss, y = torch.tensor(0.1 + rank), x.clone()
        with _coalescing_manager(async_ops=True) as calls:
            dist.all_reduce(loss)
            dist.all_reduce(y)
        calls.wait()
        assert_same_bits(y, expected)
        assert loss == torch.tensor(0.1) + torch.tensor(1.1)
        with pytest.raises(RuntimeError, match="Coalescing"), _coalescing_manager(device=torch.device("cpu")):
            pass
        assert_same_bits(summed(x), expected)

        x = x.clone()
        x[0, 0] = torch.inf if rank else 1
        assert not summed(x)[0, 0].isfinite()
        dist.destroy_process_group()
        assert tr.backend_report().quantized_calls == 12

    on_two_ranks(rank_main, tr.BackendOptions(tr.CommConfig("int8", transport=transport), "4K"))


@pytest.mark.integration
def test_the_method_names_of_torch_2_11():
    def rank_main(rank):
        inputs, group, c10d = floats(4096), dist.group.WORLD, torch._C._distributed_c10d
        x, shards, wholes = inputs[rank], torch.empty(2, 2048), torch.empty(2, 8192)
        group._reduce_scatter_base(shards[0], x, c10d.ReduceScatterOptions()).wait()
        group.reduce_scatter_tensor_coalesced([shards[1]], [x], c10d.ReduceScatterOptions()).wait()
        assert_same_bits(shards, tr.reference_reduce_scatter(inputs, INT8)[rank].expand(2, -1))
        group._allgather_base(wholes[0], x, c10d.AllgatherOptions()).wait()
        group.allgather_into_tensor_coalesced([wholes[1]], [x], c10d.AllgatherOptions()).wait()
        assert_same_bits(wholes, tr.reference_all_gather(inputs, INT8).expand(2, -1))
        group.alltoall_base(out := torch.empty(4096), x, [], [], c10d.AllToAllOptions()).wait()
        assert_same_bits(out, tr.reference_all_to_all(inputs, INT8)[rank])

    on_two_ranks(rank_main, tr.BackendOptions(INT8, "4K", all_gather=True, all_to_all=True))


@pytest.mark.integration
def test_gathers_and_all_to_alls_on_request():
    def rank_main(rank):
        group = dist.new_group(pg_options=tr.BackendOptions(INT8, "4K", all_gather=True, all_to_all=True))
        inputs = floats(40, 32)
        x, expected = inputs[rank], tr.reference_all_gather(inputs, INT8)
        dist.all_gather_into_tensor(stacked := torch.empty(2, 40, 32), x, group)
        assert_same_bits(stacked.flatten(0, 1), expected)
        dist.all_gather(parts := [torch.empty_like(x) for _ in inputs], x, group)
        assert_same_bits(torch.cat(parts), expected)
        assert_same_bits(functional.all_gather_tensor(x, 0, group).wait(), expected)
        assert_same_bits(functional.all_gather_tensor(x, 0, dist.group.WORLD).wait(), torch.cat(inputs))

        # Only rank 0 reaches the floor in the first case, and neither does in the second.
        for splits, config in (([[7, 33], [0, 3]], INT8), ([[7, 2], [0, 3]], tr.CommConfig("none"))):
            sent = [each[: sum(sizes)] for each, sizes in zip(inputs, splits, strict=True)]
            expected, received = tr.reference_all_to_all(sent, config, splits)[rank], [s[rank] for s in splits]
            dist.all_to_all_single(out := torch.empty_like(expected), sent[rank], received, splits[rank], group)
            assert_same_bits(out, expected)
        expected = tr.reference_all_to_all(inputs, INT8)[rank]
        assert_same_bits(functional.all_to_all_single(x, None, None, group).wait(), expected)
        dist.all_to_all(parts := [torch.empty(20, 32) for _ in inputs], list(x.chunk(2)), group)
        assert_same_bits(torch.cat(parts), expected)
        rows = tr.backend_report(group).rows
        assert [(row.collective, row.calls) for row in rows] == [("all_gather", 3), ("all_to_all", 3)]
        assert not tr.backend_report(dist.group.WORLD).rows

    on_two_ranks(rank_main)


@pytest.mark.integration
def test_exact_holds_for_its_thread_and_for_a_backward_pass():
    def rank_main(rank):
        inputs = floats(4096)
        x, quantized = inputs[rank].requires_grad_(), tr.reference_all_reduce(inputs, INT8)
        compiled = torch.compile(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 0, backend="eager")
        gradients, elsewhere = [], []
        x.register_hook(lambda _: gradients.append(summed(x.detach())))
        with tr.Communicator(config=INT8) as comm:
            sums = [summed, compiled, comm.all_reduce]
            for each in sums:
                assert_same_bits(each(x.detach()), quantized)
            with tr.exact():
                with tr.exact():
                    x.sum().backward()
                for each in sums:
                    assert_same_bits(each(x.detach()), sum(inputs))
                (thread := threading.Thread(target=lambda: elsewhere.append(summed(x.detach())))).start()
                thread.join()
            with pytest.raises(KeyError), tr.exact():
                raise KeyError
            for each in sums:
                assert_same_bits(each(x.detach()), quantized)
        assert_same_bits(gradients[0], sum(inputs))
        assert_same_bits(elsewhere[0], quantized)

    on_two_ranks(rank_main)


def test_exact_and_quantized_calls_run_in_order():
    def rank_main(rank):
        inputs = floats(4096)
        summed(inputs[rank])
        time.sleep(0.2 * rank)  # Rank 0 issues each second call while its first is still waiting.
        dist.all_reduce(x := inputs[rank].clone(), async_op=True)
        dist.broadcast(x, 0)
        assert_same_bits(x, tr.reference_all_reduce(inputs, INT8))
        time.sleep(0.2 * rank)
        dist.broadcast(x := inputs[rank].clone(), 1, async_op=True)
        dist.all_reduce(x)
        assert_same_bits(x, tr.reference_all_reduce([inputs[1]] * 2, INT8))
        # A point-to-point call may overtake a collective.
        if rank == 0:
            work = dist.all_reduce(x, async_op=True)
            with pytest.raises(tr.CommTimeoutError):
                work.wait(datetime.timedelta(milliseconds=10))
            dist.send(torch.ones(1), 1)
            work.wait()
        else:
            dist.recv(torch.empty(1), 0)
            dist.all_reduce(x)

    on_two_ranks(rank_main)


def test_a_callback_may_wait_for_more_collectives():
    def rank_main(rank):
        def again(done):
            dist.all_reduce(done.value()[0], async_op=True).get_future().wait()
            return summed(torch.ones(1))

        inputs = floats(4096)
        work = dist.all_reduce(x := inputs[rank].clone(), async_op=True)
        assert work.get_future().then(again).wait() == 2
        assert_same_bits(x, tr.reference_all_reduce([tr.reference_all_reduce(inputs, INT8)] * 2, INT8))

    on_two_ranks(rank_main)


@pytest.mark.integration
def test_quantized_calls_follow_a_change_of_the_timeout():
    def rank_main(rank):
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 128))
        for _ in range(2):  # DDP rebuilds its buckets before the second.
            ddp(torch.ones(128)).sum().backward()
            ddp.zero_grad()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"CommTimeoutError.*rank 1"):
                ddp(torch.ones(128)).sum().backward()
        else:
            time.sleep(2)

    on_two_ranks(rank_main, timeout_s=60)


def test_a_group_that_cannot_connect_stays_exact_and_says_so(monkeypatch, capfd):
    monkeypatch.setattr("thinreduce.parallel.transport.connect.ranks_on_one_gpu", lambda locations: "they share a GPU")

    def rank_main(rank):
        inputs = floats(4096)
        for _ in range(2):
            assert_same_bits(summed(inputs[rank]), sum(inputs))
        assert "they share a GPU" in str(tr.backend_report())

    on_two_ranks(rank_main)
    assert capfd.readouterr().err.count("they share a GPU") == 1


@pytest.mark.integration
def test_no_async_call_holds_its_caller():
    def rank_main(rank):
        inputs, world = floats(64, 64), dist.group.WORLD
        if rank == 1:
            dist.recv(torch.empty(1), 0)  # It makes no collective before rank 0 has issued them all.
        sizes, parts = np.array([32, 32]), [torch.empty(64, 64) for _ in inputs]
        works = [
            dist.all_reduce(first := inputs[rank].clone(), async_op=True),  # It also sets up the communicator.
            dist.broadcast(first, 0, async_op=True),
            dist.all_reduce(strided := inputs[rank].T.contiguous().T, async_op=True),
            dist.all_gather(parts, inputs[rank], async_op=True),
            dist.all_to_all_single(exchanged := torch.empty(64, 64), inputs[rank], sizes, sizes, async_op=True),
            dist.barrier(async_op=True),
        ]
        later = functional.all_reduce(inputs[rank], "sum", world)
        sizes[:] = 0
        if rank == 0:
            assert not any(work.is_completed() for work in works)
            dist.send(torch.ones(1), 1)
        assert all(work.wait() for work in reversed(works))
        for result in (first, strided, later.wait()):
            assert_same_bits(result, tr.reference_all_reduce(inputs, INT8))
        assert_same_bits(torch.cat(parts), tr.reference_all_gather(inputs, INT8))
        assert_same_bits(exchanged, tr.reference_all_to_all(inputs, INT8)[rank])

    on_two_ranks(rank_main, tr.BackendOptions(INT8, "4K", all_gather=True, all_to_all=True))


def test_calls_behind_a_late_peer_keep_their_mode_and_their_timeout_and_hold_no_other_thread():
    def rank_main(rank):
        inputs, parameter, world = floats(4096), torch.nn.Parameter(torch.zeros(8)), dist.group.WORLD
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        with torch.no_grad():
            dist.all_reduce(inputs[rank], async_op=True)
            gather = dist.all_gather_into_tensor(parameter, torch.ones(4), async_op=True)
        blocked = in_background(lambda: summed(torch.ones(3)))
        if rank == 1:
            blocked.result()
        while rank == 0 and len(world._backlog._futures()) < 3:
            time.sleep(0.01)
        last = dist.all_reduce(torch.ones(2), async_op=True)
        if rank == 0:
            with pytest.raises(tr.CommTimeoutError, match="an earlier call did not end"):
                world.monitored_barrier(datetime.timedelta(seconds=0.05))
            dist.send(torch.ones(1), 1)
        assert gather.wait() and last.wait() and parameter.eq(1).all() and blocked.result().eq(2).all()
        world.monitored_barrier(datetime.timedelta(seconds=60))

    on_two_ranks(rank_main)


@pytest.mark.integration
def test_split_sizes_in_every_form():
    def rank_main(rank):
        inputs, sizes = floats(11, 256), [[2, 9], [5, 6]]
        expected = tr.reference_all_to_all(inputs, INT8, sizes)[rank]
        for form in (tuple, np.array, torch.tensor, torch.Size, lambda each: list(np.int32(each))):
            received, sent = form([row[rank] for row in sizes]), form(sizes[rank])
            dist.all_to_all_single(out := torch.empty_like(expected), inputs[rank], received, sent)
            assert_same_bits(out, expected)

    on_two_ranks(rank_main, tr.BackendOptions(INT8, 0, all_to_all=True))


def test_ranks_decide_alike_whatever_their_mode_thread_or_class():
    class Tagged(torch.Tensor):
        pass

    def rank_main(rank):
        inputs = floats(2048, 4)
        with torch.inference_mode(rank == 0):
            assert_same_bits(summed(inputs[rank]), tr.reference_all_reduce(inputs, INT8))
            assert_same_bits(summed(inputs[rank].view(-1, 2)), sum(inputs).view(-1, 2))
        tagged = summed(inputs[rank].as_subclass(Tagged) if rank else inputs[rank])
        assert_same_bits(tagged.as_subclass(torch.Tensor), tr.reference_all_reduce(inputs, INT8))
        dist.all_reduce(
            pending := functional.AsyncCollectiveTensor(inputs[0].clone()) if rank == 0 else inputs[1].clone()
        )
        assert_same_bits(pending.clone(), tr.reference_all_reduce(inputs, INT8))
        for short_form in (lambda x: ([x],), lambda x: (x,), lambda x: (x, SUM), lambda x: ([x], dist.ReduceOp(SUM))):
            x = inputs[rank].clone()
            (dist.group.WORLD.allreduce(*short_form(x)) if rank else dist.all_reduce(x, async_op=True)).wait()
            assert_same_bits(x, tr.reference_all_reduce(inputs, INT8))
        with tr.exact():
            if rank == 0:
                result = summed(inputs[rank])
            else:
                result = in_background(lambda: summed(inputs[rank])).result()
        assert_same_bits(result, sum(inputs))

    on_two_ranks(rank_main)


def test_a_callback_is_exact_if_it_was_added_in_an_exact_block():
    def rank_main(rank):
        inputs, first, second = floats(4096), torch.futures.Future(), torch.futures.Future()
        with tr.exact():
            inside = first.then(lambda _: summed(inputs[rank]))
        outside = second.then(lambda _: summed(inputs[rank]))
        in_background(lambda: first.set_result(None)).result()
        with tr.exact():
            second.set_result(None)
        assert_same_bits(inside.wait(), sum(inputs))
        assert_same_bits(outside.wait(), tr.reference_all_reduce(inputs, INT8))

    on_two_ranks(rank_main)


def test_ctrl_c_is_raised_once_the_sum_has_ended():
    def rank_main(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        inputs = floats(4096)
        summed(x := inputs[rank].clone())
        if rank == 0:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                dist.all_reduce(x)
                time.sleep(60)
        else:
            time.sleep(0.5)
            dist.all_reduce(x)
        assert_same_bits(x, tr.reference_all_reduce(inputs, INT8))

    on_two_ranks(rank_main)


@pytest.mark.integration
def test_a_checkpoint_is_exact_although_every_gather_is_quantized():
    def rank_main(rank):
        torch.manual_seed(0)
        weight = (layer := torch.nn.Linear(128, 128)).weight.detach().clone()
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
        assert_same_bits(get_model_state_dict(layer, options=StateDictOptions(full_state_dict=True))["weight"], weight)
        assert_same_bits(layer.weight.full_tensor(), weight)
        layer(torch.ones(128))
        assert [row.meaning for row in tr.backend_report().rows] == ["parameters"]

    on_two_ranks(rank_main, tr.BackendOptions(INT8, "4K", all_gather=True))


@pytest.mark.integration
def test_compiled_code_that_breaks_its_graph_at_a_collective():
    def rank_main(rank):
        def step(x):
            dist.all_reduce(quantized := x + 0, async_op=True).wait()
            dist.broadcast(quantized, 0)
            with tr.exact():
                return quantized, summed(x)

        inputs = floats(4096)
        quantized, exact = torch.compile(step, backend="aot_eager")(inputs[rank])
        assert_same_bits(quantized, tr.reference_all_reduce(inputs, INT8))
        assert_same_bits(exact, sum(inputs))

        class Layers(torch.nn.Sequential):
            def forward(self, x):
                for layer in self:
                    x = tr.all_reduce(layer(x), comm)
                return x

        comm, model = tr.Communicator(config=INT8), Layers(*(torch.nn.Linear(512, 512) for _ in range(3)))
        ddp, x = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), torch.ones(2, 512)
        with torch.no_grad():
            expected = model(x)
        (result := torch.compile(ddp, backend="aot_eager")(x)).sum().backward()
        assert_same_bits(result, expected)
        assert tr.backend_report().quantized_calls > 1

    on_two_ranks(rank_main)


def test_batched_point_to_point_calls_reach_the_plain_group_and_leave_their_ops_alone():
    def rank_main(rank):
        inputs, groups, plain_send = floats(4096), [], dist.ProcessGroup.send
        dist.ProcessGroup.send = lambda group, *args: groups.append(type(group)) or plain_send(group, *args)
        send = dist.P2POp(dist.isend, inputs[rank], 1 - rank)
        for _ in range(2):
            ops = [send, dist.P2POp(dist.irecv, out := torch.empty(4096), 1 - rank)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            assert_same_bits(out, inputs[1 - rank])
            assert ops[0] is send and send.group is dist.group.WORLD
        assert groups == [dist.ProcessGroup] * 2  # Only then does PyTorch coalesce them for NCCL.

    on_two_ranks(rank_main)


@pytest.mark.integration
def test_subgroups_do_not_inherit_the_options_and_make_no_workspace_until_they_need_one():
    def rank_main(rank):
        inputs, plain = random_inputs(3, 4096, torch.float32), dist.new_group([0, 2])
        pair, alone = (dist.new_group(ranks, pg_options=SMALL) for ranks in ([0, 2], [1]))
        if rank == 1:
            assert_same_bits(summed(inputs[1], group=alone), inputs[1])
        else:
            assert type(plain) is dist.ProcessGroup
            assert_same_bits(summed(inputs[rank], group=plain), inputs[0] + inputs[2])
            assert_same_bits(summed(inputs[rank], group=pair), tr.reference_all_reduce(inputs[::2], INT8))
            assert tr.backend_report(pair).rows[0].ranks == (0, 2)
            dist.destroy_process_group(pair)
        assert not dist.group.WORLD.quantizer._connections
        dist.barrier()

    in_processes(rank_main, 3, backend="thinreduce", pg_options=SMALL)


@pytest.mark.parametrize("name", ["gloo", "cpu:gloo", "nccl", "cpu:gloo,cuda:nccl", None])
@pytest.mark.integration
def test_wrapped_groups_keep_the_name_that_the_program_gave(name, tmp_path):
    def rank_main(rank):
        dist.destroy_process_group()
        registration.apply_to_all_groups(policy_of(SMALL))
        dist.init_process_group(name, f"file://{tmp_path}/store", rank=rank, world_size=2)
        inputs, subgroup = floats(4096), dist.new_group()
        for group in (dist.group.WORLD, subgroup):
            assert name is None or dist.get_backend(group) == name
            assert_same_bits(functional.all_reduce(inputs[rank], "sum", group), tr.reference_all_reduce(inputs, INT8))
        if name == "gloo":
            dist.monitored_barrier()
        if name == "cpu:gloo":  # DeviceMesh splits groups on GPUs. Gloo can do it only if it serves one device.
            split = subgroup.split_group([0, 1], group_name="split")
            split.allreduce([x := inputs[rank].clone()], dist.AllreduceOptions()).wait()
            assert_same_bits(x, tr.reference_all_reduce(inputs, INT8))
        dist.destroy_process_group()

    in_processes(rank_main, 2)


def test_ranks_that_disagree_get_an_error():
    def rank_main(rank):
        with pytest.raises(tr.CallMismatchError):
            dist.all_reduce(x := torch.ones(4096 + rank))
        assert x.eq(1).all()
        dist.destroy_process_group()
        return True

    assert all(on_two_ranks(rank_main))


@pytest.mark.integration
def test_a_rank_that_leaves_fails_only_the_calls_that_need_it():
    def rank_main(rank):
        group = dist.new_group(timeout=datetime.timedelta(seconds=20), pg_options=SMALL)
        for each in (group, None):
            summed(torch.ones(4096), group=each)
        if rank == 1:
            os._exit(0)
        with pytest.raises(RuntimeError, match="peer"):  # Gloo's own error.
            summed(torch.ones(4096), group=group)
        dist.destroy_process_group()

    on_two_ranks(rank_main, killed=[1])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"config": "int8"}, TypeError, "config must be a CommConfig"),
        ({"min_bytes": "lots"}, ValueError, "whole number of bytes"),
        ({"min_bytes": -1}, ValueError, "must not be negative"),
        ({"all_gather": "no"}, TypeError, "all_gather must be true"),
    ],
)
def test_bad_options(settings, error, message):
    with pytest.raises(error, match=message):
        tr.BackendOptions(**settings)
