"""The quick part of the table of coverage, which benchmarks/coverage_table.py holds."""

import runpy

import pytest
from oracles import ROOT

TABLE = runpy.run_path(str(ROOT / "benchmarks" / "coverage_table.py"))
SEEDS = range(1, 41)
QUICK = [name for name, row in TABLE["ROWS"].items() if row.quick]


@pytest.mark.parametrize("name", QUICK)
def test_default_intervals_cover_and_default_tests_seldom_reject_the_truth(name):
    found = TABLE["shares"]([TABLE["ROWS"][name].sample(seed) for seed in SEEDS])
    assert found.pop(TABLE["TEST"], 0) <= 0.1
    del found[TABLE["WORST"]]
    assert min(found.values()) >= 0.9, found


def test_a_regret_bound_holds_where_half_of_the_pairs_were_hardly_seen():
    world, truth = TABLE["on_states"](100)
    problem = TABLE["from_a_log"](50, 40, 1, 100)
    assert all(TABLE["judged_draws"](problem, "causal-maxent", world, truth, 1)["regret bound"])


def test_welfare_is_covered_where_the_choice_moves_demand_too_weakly_to_find():
    held = [TABLE["firms"](300, seed, boost=0.1)["welfare"][0] for seed in SEEDS[:10]]
    assert sum(held) >= 9
