import copy
import json
import pickle
import tracemalloc

import pytest
import torch
import torch.distributed as dist
from helpers import in_processes, outcome_of
from hypothesis import given
from hypothesis import strategies as st

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.parallel.mapping import AXES, Mapping, axis_of, placement_of, with_islands
from thinreduce.plots.mapping_diagram import draw_layout

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@st.composite
def mappings(draw):
    moe_tp, inner, pp, cp = (draw(st.integers(1, 4)) for _ in range(4))
    inner_axis = draw(st.sampled_from(["moe_ep_size", "moe_cluster_size"])) if cp == 1 else "moe_cluster_size"
    world = moe_tp * inner * pp * cp
    sizes = {"tp_size": moe_tp * inner, "pp_size": pp, "cp_size": cp, inner_axis: inner}
    return Mapping(world, draw(st.integers(0, world - 1)), **sizes, cp_innermost=draw(st.booleans()))


@given(mappings())
def test_every_axis_partitions_the_world(m):
    for axis in AXES:
        size, position, group, groups = (getattr(m, f"{axis}_{what}") for what in ("size", "rank", "group", "groups"))
        assert sorted(rank for each in groups for rank in each) == list(range(m.world_size))
        assert groups == sorted(groups) and group in groups
        assert getattr(m, f"has_{axis}")() == (size > 1)
        if axis == "moe_cluster" and m.has_moe_ep():
            assert (position, groups) == (0, m.moe_ep_groups)
        else:
            assert {len(each) for each in groups} == {size} and group[position] == m.rank
        assert not axis.startswith("moe") or set(group) <= set(m.tp_group)
    in_stage = m.tp_rank * m.cp_size + m.cp_rank if m.cp_innermost else m.cp_rank * m.tp_size + m.tp_rank
    assert m.rank == m.pp_rank * m.tp_size * m.cp_size + in_stage
    assert m.tp_rank == (m.moe_tp_rank * m.moe_cluster_size + m.moe_cluster_rank) * m.moe_ep_size + m.moe_ep_rank
    assert Mapping.from_dict(json.loads(json.dumps(m.to_dict()))) == m


def test_known_layouts():
    m = Mapping(8, 5, 4, tp_size=2, pp_size=2, cp_size=2, ranks_per_numa=2)
    assert m.tp_groups == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert m.cp_groups == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert m.pp_groups == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert (m.moe_tp_group, m.attn_tp_size, m.attn_cp_size) == ([4, 5], 4, 1)
    assert (m.node_rank, m.local_rank, m.island_rank, m.is_multi_node()) == (1, 1, 2, True)
    assert Mapping(8, tp_size=4, cp_size=2, cp_innermost=True).tp_groups == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert Mapping(6, tp_size=6, ranks_per_numa=4).islands == [[0, 1, 2, 3], [4, 5]]

    m = Mapping(8, 6, tp_size=8, moe_tp_size=2)
    assert (m.moe_ep_size, m.moe_ep_group, m.moe_tp_groups) == (4, [4, 5, 6, 7], [[0, 4], [1, 5], [2, 6], [3, 7]])

    m = Mapping(4, 3, auto_parallel=True)
    assert all(getattr(m, f"{axis}_group") == [3] for axis in AXES) and m.next_pp_rank() == 3


def test_stages_and_shares():
    stages = [Mapping(6, rank, tp_size=2, pp_size=3) for rank in (1, 3, 5)]
    assert [(m.prev_pp_rank(), m.next_pp_rank()) for m in stages] == [(5, 3), (1, 5), (3, 1)]
    flags = [[m.is_first_pp_rank(), m.is_second_last_pp_rank(), m.is_last_pp_rank()] for m in stages]
    assert flags == torch.eye(3).bool().tolist()
    layers = [Mapping(8, rank, pp_size=8).pp_layers(61) for rank in range(8)]
    assert list(map(len, layers)) == [8, 8, 8, 8, 8, 7, 7, 7]
    assert [layer for stage in layers for layer in stage] == list(range(61))
    experts = [Mapping(4, rank, tp_size=4, moe_ep_size=4).ep_experts(10) for rank in range(4)]
    assert experts == [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]
    with pytest.raises(ValueError, match="num_layers is 2"):
        stages[0].pp_layers(2)


def test_one_view_of_a_huge_world_tabulates_nothing():
    tracemalloc.start()
    m = Mapping(100_000, 54_321, tp_size=8, cp_size=125, pp_size=100)
    view = {axis: getattr(m, f"{axis}_group") for axis in AXES}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert view["pp"] == list(range(321, 100_000, 1000)) and m.next_pp_rank() == 55_321
    assert peak < 100_000  # Less than a byte per rank.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 4}, "rank must be from 0 to 3, not 4"),
        ({"rank": -1, "enable_attention_dp": True}, "rank must be from 0 to 3"),
        ({"rank": True}, "rank must be an integer"),
        ({"tp_size": -2, "pp_size": -2}, "tp_size must be positive"),
        ({"moe_ep_size": 0}, "moe_ep_size.* must be positive"),
        ({"pp_size": 2}, "world_size is 4, but must be 8"),
        ({"moe_ep_size": 3}, "tp_size is 4, but must be a multiple of 3"),
        ({"moe_ep_size": 2, "moe_cluster_size": 2}, "cannot be combined with moe_cluster_size"),
        ({"tp_size": 2, "cp_size": 2, "moe_ep_size": 2}, "cannot be combined with cp_size"),
        ({"attn_cp_size": 2}, "attn_cp_size must be 1"),
        ({"attn_tp_size": 2}, "attn_tp_size=2"),
        ({"tp_size": 1, "cp_size": 4, "auto_parallel": True}, "auto_parallel.*cp_size=4"),
        ({"ranks_per_numa": 3}, "must divide gpus_per_node"),
        ({"cp_innermost": "no"}, "cp_innermost must be True or False"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Mapping(**{"world_size": 4, "tp_size": 4} | settings)


def test_only_the_rank_changes_and_the_hash_ignores_it():
    cp_config = {"cp_type": "ULYSSES"}
    m = Mapping(4, tp_size=4, cp_config=cp_config, enable_attention_dp=True)
    keyed, before = {m: "found"}, copy.copy(m)
    cp_config.clear()
    m.rank = 3
    assert (keyed[m], m.tp_rank, m.cp_config) == ("found", 3, {"cp_type": "ULYSSES"}) and m != before
    assert Mapping.from_dict(m.to_dict()) == pickle.loads(pickle.dumps(m)) == m
    for change in ({"cp_config": None}, {"enable_attention_dp": False}, {"cp_innermost": True}):
        assert Mapping.from_dict(m.to_dict() | change) != m
    with pytest.raises(ValueError, match="not 4"):
        m.rank = 4
    for name in ("tp_size", "tp_rank"):
        with pytest.raises(AttributeError, match=name):
            setattr(m, name, 2)


@pytest.fixture
def saved(tmp_path):
    def save(document):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(document, indent=1), encoding="utf-8-sig", newline="\r\n")
        return path

    return save


def test_checkpoint_and_engine_files(saved):
    block = {"world_size": 8, "tp_size": 4, "pp_size": 2, "moe_tp_size": -1, "moe_ep_size": 2, "auto_parallel": 0}
    newer = block | {"cp_config": {}, "enable_lm_head_tp_in_adp": False, "dwdp_size": 0, "dwdp_rank": 0}
    engine = {"pretrained_config": {"mapping": newer}, "build_config": {"auto_parallel_config": {"world_size": 1}}}
    expected = Mapping(8, 5, tp_size=4, pp_size=2, moe_ep_size=2, ranks_per_numa=4)
    for document in ({"dtype": "float16", "mapping": block}, engine, block, {"mapping": block | {"world_size": None}}):
        assert Mapping.from_file(saved(document), 5, ranks_per_numa=4) == expected


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"dwdp_size": 4}, "dwdp_size=4"), ({"next_year": 1}, "'next_year'"), ({"cp_size": 2}, "cp_innermost")],
)
def test_what_a_file_leaves_open_or_adds_is_warned_about(saved, extra, message):
    with pytest.warns(UserWarning, match=f"config.json.*{message}"):
        assert Mapping.from_file(saved({"mapping": {"tp_size": 2} | extra})).tp_group == [0, 1]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"mapping": {"world_size": 2, "tp_sise": 2}}, "'tp_sise'. Did you mean 'tp_size'"),
        ({"mapping": {"tp_size": "two"}}, "tp_size must be an integer"),
        ({"hidden_size": 768}, "no 'mapping' block"),
        ({"draft": {"mapping": {"tp_size": 1}}, "mapping": {"tp_size": 2}}, "draft.mapping and mapping differ"),
    ],
)
def test_bad_files(saved, document, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        Mapping.from_file(saved(document))


def test_a_communicator_gets_its_own_groups_islands():
    groups = [range(8), range(0, 8, 2), range(0, 8, 4), range(4), range(6)]
    assert [with_islands(None, group, 4).ranks_per_numa for group in groups] == [4, 2, None, None, None]
    assert with_islands(tr.CommConfig(ranks_per_numa=2), range(8), 4).ranks_per_numa == 2


def test_groups_mesh_and_communicators_on_four_processes(tmp_path):
    config = tr.CommConfig(codec="none")

    def work(rank):
        m, x, seen = Mapping(4, rank, tp_size=2, pp_size=2), torch.full((8,), rank + 1.0), {}
        seen["rank left at 0"] = str(outcome_of(lambda: Mapping(4, tp_size=4).process_group("tp")))
        seen["other axes"] = str(outcome_of(lambda: m.process_group("tp" if rank else "pp")))
        for axis in ("tp", "pp", "cp"):
            with m.communicator(axis, "cpu", config) as comm:
                seen[axis] = comm.all_reduce(x)[0].item()
        with Mapping(4, rank, tp_size=4, ranks_per_numa=2).communicator("tp", "cpu", config) as comm:
            seen["islands"] = comm.explain(x).config.algorithm, comm.explain(x).config.ranks_per_numa

        made, mesh = dist.get_pg_count(), m.device_mesh("cpu")
        assert mesh["tp"].get_group() is copy.copy(m).process_group("moe_tp") and mesh["pp"].mesh.tolist() == m.pp_group
        assert list(mesh.get_coordinate()) == [m.pp_rank, m.cp_rank, m.tp_rank]
        newer = Mapping(4, rank, tp_size=2, cp_size=2, cp_innermost=True).device_mesh("cpu", moe=True)
        assert dist.get_process_group_ranks(newer.get_group("moe_tp")) == [rank % 2, rank % 2 + 2]
        assert dist.get_pg_count() == made

        stale = m.process_group("tp")
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/again", rank=rank, world_size=4)
        assert m.process_group("tp") is not stale
        dist.all_reduce(x, group=m.process_group("tp"))
        dist.barrier()
        return seen | {"again": x[0].item()}

    results = in_processes(work, 4)
    sums = {key: [seen[key] for seen in results] for key in ("tp", "pp", "cp", "again")}
    assert sums == {"tp": [3, 3, 7, 7], "pp": [4, 6, 4, 6], "cp": [1, 2, 3, 4], "again": [3, 3, 7, 7]}
    for seen in results:
        assert seen["islands"] == ("hierarchical", 2)
        assert "is for rank 0 of 4, but this process is rank" in seen["rank left at 0"]
        assert "groups of 2 ranks, 2 apart, and rank 1 of 2 ranks, 1 apart" in seen["other axes"]


def test_the_command(saved, capsys):
    def printed(*arguments):
        assert main(["mapping", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    assert "Rank 0 is GPU 0 of node 0" in printed()
    assert "crossing" not in printed("--tp", 4, "--pp", 2)
    text = printed(saved({"mapping": {"tp_size": 3, "pp_size": 4}}), "--ranks-per-numa", 4)
    assert "crossing nodes: 1 of 4 groups, first [6, 7, 8]" in text
    assert "crossing islands inside a node: 1 of 4 groups, first [3, 4, 5]" in text
    text = printed("--world-size", 100_000, "--pp", 12_500, "--rank", 99_999)
    assert len(text) < 1000 and "position 12499 in [7, 15, ..., 99999]" in text
    assert main(["mapping", "--tp", "4", "--moe-ep", "3"]) == 1
    assert "moe_ep_size=3" in capsys.readouterr().err


def test_the_drawing_of_a_huge_world_shows_the_ranks_own_groups(tmp_path):
    m = Mapping(100_000, 54_321, tp_size=8, pp_size=12_500)
    axes = {name: axis_of(m, name) for name in ("tp", "pp")}
    tp, pp = draw_layout(axes, placement_of(m), m.rank, "title", tmp_path / "layout.svg").axes
    shown = {int(label.get_text()) for label in pp.get_xticklabels()}
    assert len(shown) <= 64 and shown >= {*m.tp_group, *m.pp_group[:2], m.pp_group[-1]}
    assert {line.get_linestyle() for line in tp.lines} == {"-", "None"}
    assert sum(line.get_linestyle() == ":" for line in pp.lines) == 8
    assert "<svg" in (tmp_path / "layout.svg").read_text()
