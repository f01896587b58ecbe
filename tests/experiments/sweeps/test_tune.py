import json

import pytest
import torch
from helpers import RELEASED_FILES, assert_same_bits, in_processes, random_inputs

import thinreduce as tr
from thinreduce.__main__ import main
from thinreduce.configs.formats.tuning_table import Machine, Tuned, default_table_path, merge_into_table, read_table
from thinreduce.experiments.sweeps.tune import TuneJob, advice_on_islands, fewest_sms_near_the_best, search
from thinreduce.parallel.communicator import dispatcher_of
from thinreduce.parallel.transport.topology import describe_hardware

INT8, AUTO = tr.CommConfig("int8"), tr.CommConfig("auto")


@pytest.fixture(autouse=True)
def own_table(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))


def tuned(codec, size, time_us=10.0, algorithm="one_shot", chunk=8192, sms=3, islands=None):
    return Tuned(codec, 64 if "hadamard" in codec else 128, "bfloat16", size, islands, algorithm, chunk, sms, time_us)


def save(ranks, *settings):
    hardware = tr.run_ranks(
        lambda comm: describe_hardware(dispatcher_of(comm).rendezvous, comm.device, dispatcher_of(comm).resources),
        ranks,
    )[0]
    merge_into_table(default_table_path(), Machine(hardware, ranks, "symmetric_memory"), settings)


def path_of(comm, numel, config=None):
    config = comm.explain(torch.empty(numel).bfloat16(), config).config
    return config.algorithm, config.chunk_bytes, config.num_sm


@pytest.mark.integration
def test_the_default_never_seems_to_beat_itself():
    # No such chunk fits the workspace, which leaves the default as the only candidate.
    rows = tr.tune(codec="int8", min_bytes="16K", max_bytes="256K", chunk_bytes="1G", iterations=2, device="cpu")
    assert [(row["chunk_bytes"], row["note"]) for row in rows] == [(256 << 10, "1.00x the untuned speed")] * 6


@pytest.mark.integration
def test_the_command_saves_what_communicators_then_use(capsys):
    flags = "--codec int8 -b 32K -e 32K -n 2 --chunk-bytes 16K --num-sm 1,2 --device cpu"
    assert main(["tune", *flags.split()]) == 0 and "untuned speed" in capsys.readouterr().out
    ((machine, (int8, none)),) = read_table(default_table_path()).items()
    assert (machine.ranks, int8.codec, none.codec, int8.size_bytes) == (2, "int8", "none", 32768)

    def rank(rank):
        # Only rank 0's table counts.
        with tr.Communicator(device="cpu", config=INT8, tuning=rank == 0) as comm:
            return path_of(comm, 16384), comm.explain(torch.empty(16384).half()).reasons[-1]

    expected = (
        (int8.algorithm, int8.chunk_bytes, int8.num_sm),
        "algorithm, chunk_bytes, num_sm: as tuned for 32768 bytes",
    )
    assert in_processes(rank, 2) == [expected] * 2


@pytest.mark.integration
def test_the_nearest_size_fills_what_is_open_and_the_bits_stay():
    save(2, tuned("int8", 1 << 16), tuned("int8", 1 << 20, algorithm="two_shot", chunk=65536, sms=2))
    inputs = random_inputs(2, 40_001)

    def rank(comm):
        paths = [path_of(comm, numel) for numel in (100_000, 200_000, 1 << 21, 1 << 24)]
        others = [
            tr.CommConfig("int8", num_sm=1),
            tr.CommConfig("int8", "two_shot"),
            tr.CommConfig("int8", group_size=64),
        ]
        return comm.all_reduce(inputs[comm.rank]), paths, {path_of(comm, 100_000, each)[:2] for each in others}

    for y, paths, others in tr.run_ranks(rank, 2, config=INT8):
        assert_same_bits(y, tr.reference_all_reduce(inputs, INT8))
        assert paths == [("one_shot", 8192, 3), ("two_shot", 65536, 2), ("two_shot", 65536, 2), paths[3]]
        assert paths[3][:2] == ("two_shot", 256 << 10)  # Too far from anything that was measured.
        assert others == {("two_shot", 256 << 10)}


def test_a_table_never_chooses_between_flat_and_hierarchical():
    save(4, tuned("int8", 1 << 20, 1.0, "hierarchical", 32768, 2, islands=2))
    configs = [INT8, tr.CommConfig("int8", ranks_per_numa=2)]
    flat, islands = tr.run_ranks(lambda comm: [path_of(comm, 1 << 19, each) for each in configs], 4)[0]
    assert flat[:2] == ("two_shot", 256 << 10) and islands == ("hierarchical", 32768, 2)


@pytest.mark.integration
def test_with_islands_both_shapes_are_tuned_and_one_is_advised():
    job = TuneJob(tr.CommConfig(ranks_per_numa=2), ("int8",), (65536,), torch.bfloat16, [32768], [1], 1, 0)
    (rows,) = tr.run_ranks(lambda comm: list(search(comm, job)), 4)[0]
    assert [(row["algorithm"] == "hierarchical", row["ranks_per_numa"]) for row in rows] == [(False, None), (True, 2)]
    rows[0]["time_us"], rows[1]["time_us"] = 3, 2
    assert advice_on_islands(rows) == [
        "int8 at 64 KiB: hierarchical has 1.50 times flat's speed, so consider ranks_per_numa=2"
    ]


def test_a_setting_that_does_not_fit_the_workspace_is_passed_over():
    save(2, tuned("int8", 1 << 20, chunk=1 << 30))
    plan = tr.run_ranks(lambda comm: comm.explain(torch.empty(1 << 19).half()), 2, config=INT8)[0]
    assert plan.config.chunk_bytes == 256 << 10 and "not as tuned" in plan.reasons[-1]


@pytest.mark.integration
def test_the_auto_codec_is_exact_unless_quantizing_was_measured_to_pay():
    def codecs(comm):
        plans = [comm.explain(x := torch.randn(size // 2).bfloat16()) for size in (1 << 14, 1 << 17, 1 << 20)]
        x = torch.linspace(-1, 1, len(x)).bfloat16()
        assert_same_bits(comm.all_reduce(x), tr.reference_all_reduce([x, x], plans[-1].config))
        return [plan.config.codec for plan in plans]

    assert tr.run_ranks(codecs, 2, config=AUTO) == [["none"] * 3] * 2
    sizes = {1 << 14: 12.0, 1 << 17: 9.5, 1 << 20: 6.0}
    save(
        2, *(each for size, time in sizes.items() for each in (tuned("none", size), tuned("int8_hadamard", size, time)))
    )
    save(2, tuned("none", 1 << 21), tuned("none", 3 << 18))
    assert tr.run_ranks(codecs, 2, config=AUTO) == [["none", "none", "int8_hadamard"]] * 2
    with pytest.raises(ValueError, match="explain"):
        tr.quantize(torch.ones(4), AUTO)


def test_the_fewest_sms_within_two_and_a_half_percent_win():
    configs = [tr.CommConfig(num_sm=count) for count in (64, 16, 8)]
    assert fewest_sms_near_the_best(configs, [100, 102.4, 102.6]).num_sm == 16


VERSION_1 = (RELEASED_FILES / "tuning_v1.json").read_text()


def test_format_version_1_opens_whole_and_keeps_other_machines():
    default_table_path().parent.mkdir()
    default_table_path().write_text(VERSION_1)
    merge_into_table(default_table_path(), Machine("other", 2, "process_group"), [tuned("int8", 1)])
    assert read_table(default_table_path())[Machine("8 x Imaginary GPU", 8, "symmetric_memory")] == [
        Tuned("int8", 128, "bfloat16", 1048576, None, "two_shot", 65536, 16, 21.5)
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1, "has nothing for 2 ranks"),
        (VERSION_1[:100], "JSON"),
        (VERSION_1.replace('"format_version": 1', '"format_version": 2'), "newer thinreduce"),
        (VERSION_1.replace("65536", "-1"), "chunk_bytes"),
        (VERSION_1.replace("two_shot", "hierarchical"), "ranks_per_numa"),
        (json.dumps({"format_version": 1, "machines": [3]}), "keys and values"),
    ],
    ids=range(6),
)
def test_a_damaged_or_foreign_table_is_ignored_with_a_warning(text, cause, capsys):
    default_table_path().parent.mkdir()
    default_table_path().write_text(text)
    with pytest.warns(UserWarning, match=f"tuning table is ignored: .*tuning.json.*{cause}"):
        assert tr.run_ranks(lambda comm: path_of(comm, 1 << 19), 2, config=INT8)[0][:2] == ("two_shot", 256 << 10)
    if text != VERSION_1:
        assert main(["tune"]) == 1 and "would be lost" in capsys.readouterr().err
        assert default_table_path().read_text() == text
