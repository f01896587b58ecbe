import pytest
from helpers import in_processes

import thinreduce as tr
from thinreduce.experiments.sharded_ops import run_table


@pytest.mark.parametrize(
    ("ranks", "rows"), [(2, 33), *(pytest.param(*each, marks=pytest.mark.integration) for each in ((4, 51), (8, 69)))]
)
def test_the_ops_issue_what_the_table_says_and_match_an_unsharded_run(ranks, rows):
    def rank(_):
        with tr.Communicator(device="cpu") as comm:
            outcomes = list(run_table(comm))
        return len(outcomes), [repr(outcome) for outcome in outcomes if not outcome.ok]

    assert in_processes(rank, ranks, timeout_s=220) == [(rows, [])] * ranks


def test_the_table():
    table, kind = tr.ShardingConfigs(64), tr.ShardingType
    assert table.device_count == 8
    assert [(row[0], row[2], row[3]["all-reduce"]) for row in table.layernorm_refs] == [
        *(((8, 1), kind.DP, 2), ((8, 1), kind.TP_COL, 0), ((4, 2), kind.DP_TP_COL, 2), ((2, 4), kind.DP_TP_COL, 2))
    ]
    assert [row[4]["all-reduce"] for row in tr.ShardingConfigs(4).self_attn_refs] == [1, 2, 2, 1, 1, 1, 1, 2, 2]
    assert [len(tr.ShardingConfigs(ranks).softmax_refs) for ranks in range(2, 9)] == [3, 3, 5, 3, 7, 3, 7]
    with pytest.raises(ValueError, match="2 or more"):
        tr.ShardingConfigs(1)
