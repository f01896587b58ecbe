"""Made-up logs, in the layouts that nccl-tests prints."""

SIZES = [1 << power for power in range(10, 31, 2)]


def time_of(size, ranks, gbps=100, passes=2):
    return 20 + passes * (ranks - 1) / ranks * size / gbps / 1e3


def device_lines(ranks, nodes=1, gpu="NVIDIA H200", groups=1):
    size = ranks // nodes
    return [
        f"#  Rank {rank:2} Group {rank % groups:2} Pid 7 on node{rank // size} device {rank % size} [0x10] {gpu}\n"
        for rank in range(ranks)
    ]


def table(ranks, gbps=100, sizes=SIZES, preamble="float  sum  -1", passes=2, first="", second=""):
    """`first` and `second` are other output, which lands between the three writes that print a row."""
    lines = []
    for size in sizes:
        algbw = size / (time := time_of(size, ranks, gbps, passes)) / 1e3
        half = f"  {time:9.2f} {algbw:7.2f} {algbw * passes * (ranks - 1) / ranks:7.2f}       0"
        in_place = f"  {time / 2:9.2f} {algbw * 2:7.2f} {algbw * 2 * passes * (ranks - 1) / ranks:7.2f}       0"
        count = size // 4 // (1 if passes == 2 else ranks)
        lines.append(f"{size:12}  {count:12}  {preamble}{first}{half}{second}{in_place}\n")
    return "".join(lines)


def make_log(ranks=4, nodes=1, gbps=100, gpu="NVIDIA H200", **layout):
    return "".join(
        [
            f"# nThread 1 nGpus 1 minBytes 1024 maxBytes {SIZES[-1]} graph: 0\n# Using devices\n",
            *device_lines(ranks, nodes, gpu),
            "#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n",
            table(ranks, gbps, **layout),
            "# Out of bounds values : 0 OK\n",
        ]
    )
