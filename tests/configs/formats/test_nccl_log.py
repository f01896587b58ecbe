"""The reader of nccl-tests logs. A warning that a test does not expect fails it."""

import itertools
import re
import warnings

import pytest
from nccl_logs import SIZES, device_lines, make_log, table, time_of

import thinreduce as tr
from thinreduce.configs.formats import nccl_log, text_files

pytestmark = pytest.mark.filterwarnings("error")
LOG = make_log(16, 2)
DEBUG = "node0:7:7 [0] NCCL INFO Channel 00/02 : 0 1 2 3\n"
NO_NODES = "the node count is unknown"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "a.log").write_bytes(text.encode())
        assert nccl_log.is_nccl_log(tmp_path / "a.log")
        return tr.read_nccl_log(tmp_path / "a.log")

    return read


def tagged(tag, text=LOG):
    return "".join(tag.format(number) + line for number, line in enumerate(text.splitlines(keepends=True)))


def runs_of(rows):
    return [(key, len(list(group))) for key, group in itertools.groupby(row["hardware"] for row in rows)]


TAGS = [
    "    ",
    "> ",
    "[1,0]<stdout>:",
    " 0: ",
    "[0] ",
    "[pod/a-0/main] ",
    "2025-01-02T03:04:{:02}Z ",
    "{:6}\t",
    "a.log:{}:",
]
LAYOUTS = {
    **{tag: tagged(tag) for tag in TAGS},
    **{f"{tag} and debug": tagged(tag, make_log(16, 2, first=DEBUG, second=DEBUG)) for tag in TAGS},
    "a tag on each write": tagged("[0] ", make_log(16, 2, first="[0] ", second="[0] ")),
    "no root": make_log(16, 2, preamble="float sum"),
    "debug after the op": make_log(16, 2, preamble="float sum", first=DEBUG * 2),
    "a host of digits": make_log(16, 2, first="3767c65:8:8 [0] NCCL INFO x\n"),
    "other output in a row": make_log(16, 2, first="[1700000000.1] [node0:7:0] UCX WARN no memory\n"),
    "an unfinished debug line": LOG.replace("\n        4096", "\n" + DEBUG.strip() + "        4096"),
    "wrapped": make_log(16, 2, second="\n"),
    "pasted": "$ ./all_reduce_perf -b 1K\n```\n" + re.sub(" +", "\xa0", LOG).replace("#", "").replace("\n", "\r\n\r\n"),
    "coloured": tagged("\x1b[36m(worker pid=7)\x1b[0m "),
    "a Markdown table": re.sub(r"(?m)^ .*", lambda row: f"| {' | '.join(row[0].split())} |", LOG),
    "more columns": LOG.replace("       0\n", "       0  RING  SIMPLE  32\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_rows(read, layout):
    rows = read(LAYOUTS[layout])
    assert [row["size_bytes"] for row in rows] == SIZES
    assert {(row["ranks"], row["hardware"], row["collective"], row["source"], row["dtype"]) for row in rows} == {
        (16, "16 x NVIDIA H200, on 2 machines", "all_reduce", "imported", "float32")
    }
    assert [row["time_us"] for row in rows] == pytest.approx([time_of(size, 16) for size in SIZES], abs=0.01)


def test_rccl_tests(read):
    log = make_log(8, gpu="", preamble="fp8_e4m3 sum -1").replace("Group  0 ", "").replace("graph: 0", "graph: 2")
    (row, *_) = read(log.replace("#  size", "RCCL version : 2.27.7-HEAD:96a25b5\n#  size"))
    assert [row[name] for name in ("hardware", "dtype", "versions", "launch")] == [
        *("8 x unnamed GPU", "fp8_e4m3", "RCCL 2.27.7", "graph")
    ]


@pytest.mark.parametrize("kept", [slice(71, None), slice(64), slice(8), slice(0, None, 71)], ids=str)
def test_a_clipped_device_list_gives_the_ranks_and_no_node_count(read, kept):
    with pytest.warns(UserWarning, match=NO_NODES):
        rows = read("".join(device_lines(72, 9)[kept]) + table(72))
    assert runs_of(rows) == [("72 x NVIDIA H200, on an unknown number of machines", len(SIZES))]


def test_nodes_that_share_a_host_name_are_not_one_node(read):
    for log in (LOG, one_gpu_per_task(16, 2, "{0:x}0"), make_log(2, 2)):
        with pytest.warns(UserWarning, match=f"{NO_NODES}: a host lists a GPU twice"):
            assert "unknown number" in read(log.replace("node1", "node0"))[0]["hardware"]


def one_gpu_per_task(ranks, nodes, bus):
    """`bus` is formatted with the GPU's index, and with that of its pair."""

    def as_task(line):
        rank, host, gpu = int(line[1]), line[2], int(line[3])
        return f"Rank {rank} Group 0 Pid {100 + rank} on {host} device 0 [0x{bus.format(gpu, gpu // 2)}]"

    return re.sub(r"Rank +(\d+) .* on (\w+) device (\d+) \S+", as_task, make_log(ranks, nodes))


@pytest.mark.parametrize("bus", ["00", "{0:x}0", "{1:x}0"])
@pytest.mark.parametrize(("ranks", "nodes"), [(8, 1), (16, 2), (4, 4)])
def test_one_gpu_per_task_keeps_the_nodes(read, ranks, nodes, bus):
    assert read(one_gpu_per_task(ranks, nodes, bus)) == read(make_log(ranks, nodes))


def test_debug_output_or_the_count_column_can_give_the_ranks(read):
    with pytest.warns(UserWarning, match=NO_NODES):
        assert read("n:1:1 [0] NCCL INFO comm 0x1 rank 0 nranks 512 - Init COMPLETE\n" + table(512))[0]["ranks"] == 512
        (row,) = read(table(512, sizes=[4096], passes=1))
    assert (row["ranks"], row["collective"]) == (512, "reduce_scatter")


def test_a_split_communicator_has_the_ranks_of_one_group(read):
    rows = read("".join(device_lines(16, 2, groups=8)) + table(2))
    assert runs_of(rows) == [("2 x NVIDIA H200, on 2 machines", len(SIZES))]


def test_each_of_several_runs_keeps_its_own_ranks_and_nodes(read):
    logs = [make_log(8, 2), make_log(8, gpu="B200"), make_log(2)]
    expected = [(name, len(SIZES)) for name in ("8 x NVIDIA H200, on 2 machines", "8 x B200", "2 x NVIDIA H200")]
    assert runs_of(read("".join(logs))) == expected
    assert runs_of(read("".join(device_lines(16, 4)) + "".join(logs))) == expected  # The first launch failed.
    assert runs_of(read(re.sub(r"(?m)^# (?! Rank).*\n", "", "".join(logs)))) == expected
    streams = [tagged(f"job{number}: ", log).splitlines(keepends=True) for number, log in enumerate(logs)]
    assert runs_of(read("".join(itertools.chain(*itertools.zip_longest(*streams, fillvalue=""))))) == expected


@pytest.mark.parametrize("sizes", [[SIZES] * 3, [SIZES[-1:]] * 3, [SIZES[-3:-2], SIZES[-2:-1], SIZES[-1:]]])
def test_bare_tables_do_not_take_the_devices_of_an_earlier_run(read, sizes):
    first, *others = (table(ranks, sizes=each) for ranks, each in zip((4, 2, 8), sizes, strict=True))
    with pytest.warns(UserWarning, match=NO_NODES):
        rows = read("".join([*device_lines(4), first, *others]))
    assert [name for name, _ in runs_of(rows)] == ["4 x NVIDIA H200", "2 x unnamed GPU", "8 x unnamed GPU"]


def test_a_row_that_is_clipped_anywhere_is_read_right_or_reported(read):
    start, row = "".join(device_lines(4)), table(4, sizes=[1 << 30]).strip()
    before, whole = table(4, sizes=[1 << 28]), read(start + row)
    for length in range(1, len(row)):
        for text in (start + before + row[:length], start + row[-length - 12 :] + "\n" + before):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = [each for each in read(text) if each["size_bytes"] != 1 << 28]
            is_fragment = text.endswith(before) and length < len(row) // 2  # Only in-place cells are left of it.
            assert found == whole or (not found and (caught or is_fragment)), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  0  0  float  sum  -1  20.00  0.00  0.00  0\n", "line 1: left out, since a message of 0 bytes"),
        ("  1024  256  float  sum  -1  20.00  9.00  13.50  0\n", "line 1: .* do not give the algbw"),
        ("# Collective test starting: alltoallv_perf\n" + make_log(), "lines 9, .* and 6 more: .* but alltoallv"),
        (make_log(2).replace(" 0\n", " N/A\n"), "but sendrecv"),
        (make_log(2, preamble="float sum 0"), "a collective with a root"),
        (table(512), "does not list its devices"),
        ("".join(device_lines(512)[:500]) + "...\n" + table(512, gbps=10), "does not list all its devices"),
        ("".join(device_lines(8)) + table(4), "no all_reduce or reduce_scatter over 8 or more ranks"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_an_error_alone_and_a_warning_among_other_runs(read, text, message):
    with pytest.raises(ValueError, match=rf"a\.log has no timed rows.*{message}"):
        read(text)
    with pytest.warns(UserWarning, match=message):
        assert len(read(text + LOG)) == len(SIZES)


def with_checks(out_of_place, in_place, preamble="float none -1"):
    log = make_log(preamble=preamble, passes=1)
    return log.replace("       0\n", f" {in_place}\n").replace("       0 ", f" {out_of_place} ")


@pytest.mark.parametrize(
    ("log", "collective"),
    [
        (with_checks("0", "N/A"), "all_to_all"),
        (with_checks("0e+00", "N/A", "float"), "all_to_all"),
        ("# Collective test starting: alltoall_perf\n" + with_checks("N/A", "N/A"), "all_to_all"),
        (with_checks("0", "0"), "all_gather"),
        ("# Collective test starting: all_gather_perf\n" + with_checks("N/A", "N/A"), "all_gather"),
    ],
    ids=range(5),
)
def test_its_name_or_its_checks_tell_alltoall_from_all_gather(read, log, collective):
    rows = read(log)
    assert {(row["collective"], row["ranks"]) for row in rows} == {(collective, 4)} and len(rows) == len(SIZES)
    assert rows[-1]["busbw_gbps"] == pytest.approx(rows[-1]["algbw_gbps"] * 3 / 4, rel=1e-5)


@pytest.mark.parametrize("checks", [("N/A", "N/A"), ("0e+00", "1e+00")])
def test_an_unnamed_all_gather_could_be_an_alltoall(read, checks):
    with pytest.warns(UserWarning, match="alltoall prints the same columns"):
        assert read(with_checks(*checks)) == read(with_checks("0", "0"))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_log_is_read_across_blocks_after_other_output(read, monkeypatch, ending):
    zero_bytes = "  0  0  float  sum  -1  20.00  0.00  0.00  0\n"
    text, expected = DEBUG * 100 + make_log(4, first=DEBUG) + zero_bytes, read(make_log(4))
    for size in range(300, 350):
        monkeypatch.setattr(text_files, "BLOCK_BYTES", size)
        monkeypatch.setattr(nccl_log, "MAX_PREAMBLE_BYTES", 20 * nccl_log.BLOCK_BYTES)
        with pytest.warns(UserWarning, match=f"line {len(text.splitlines())}: left out"):
            assert read(text.replace("\n", ending)) == expected


def test_too_many_rows_or_none(read, monkeypatch):
    with pytest.raises(ValueError, match="give the text that a finished run printed"):
        read("# nThread 1 nGpus 1\n" + DEBUG)
    monkeypatch.setattr(nccl_log, "MAX_ROWS", 10)
    with pytest.raises(ValueError, match="limit of 10 rows"):
        read(LOG)
