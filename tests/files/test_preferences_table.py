import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app
from cvxbirl.model.fingerprint import fingerprint


def frame(text):
    header, *rows = (row.split(",") for row in text.split("/"))
    return pd.DataFrame(rows, columns=header)


TABLES = {
    "transitions": frame("state,action,next_state,probability/s,fast,s,1/s,slow,s,1"),
    "features": frame("state,action,speed/s,fast,1/s,slow,0"),
    "demonstrations": frame("trajectory,state,action,count/Ann,s,fast,3/Bob,s,slow,1"),
    "compared": frame("trajectory,step,state,action/7,0,s,slow/7,2,s,slow"),
    "preferences": frame("Worse,Better,Count,judge/7,ann,5,x/Ann,7.0,1,y/Bob,7,0,z/Ann,Bob,1,z"),
}


def read(**changes):
    return cb.from_tables(discount=0.9, **TABLES | changes)


def test_a_folder_and_a_workbook_give_the_log_odds_of_the_counts(tmp_path):
    cb.save(read(), tmp_path / "folder")
    with pd.ExcelWriter(tmp_path / "study.xlsx") as book:
        for name, table in (TABLES | {"problem": frame("key,value/discount,0.9")}).items():
            table.to_excel(book, sheet_name=name, index=False)
    for place, method, odds in (
        ("folder", "bradley-terry", 5 / 2),
        ("study.xlsx", "causal-maxent+bradley-terry", 8 / 3),
    ):
        arguments = ["fit", str(tmp_path / place), "--method", method, "--prior", "flat", "--json"]
        weights = json.loads(CliRunner().invoke(app, arguments).stdout)["weights"]
        assert weights["speed"] == pytest.approx(np.log(odds), rel=1e-4)


FAST, SLOW = [(0, 0), (0, 0), (0, None)], [(0, 1)]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"demos": None},
        {"demos": [SLOW, FAST], "preferences": [(FAST, SLOW, 2.5), (SLOW, FAST), (FAST, FAST)]},
        {"demos": None, "preferences": [(FAST, SLOW), (SLOW, FAST)] * 6},
    ],
)
def test_preferences_load_back_equal(changes, tmp_path):
    problem = read().replace(**changes)
    cb.save(problem, tmp_path)
    loaded = cb.load(tmp_path)
    assert fingerprint(loaded) == fingerprint(problem)
    assert "format = 3" in (tmp_path / "problem.toml").read_text()
    if "preferences" not in changes:
        assert loaded.preferences.better.names == ("Ann", "7", "Bob")
    cb.save(problem.replace(preferences=None), tmp_path)
    assert not {"preferences", "compared"} & {path.stem for path in tmp_path.iterdir()}


def test_a_trajectory_that_is_never_compared_is_noted():
    split = frame("trajectory,step,state,action/7,0,s,slow/7x,2,s,slow")
    assert read().notes == ('preferences: these columns are not read: "judge".',)
    assert '"7x"' in read(compared=split).notes[1]


def test_a_demonstration_may_be_repeated_among_the_compared():
    both = frame("trajectory,step,state,action/7,0,s,slow/7,2,s,slow/Ann,0,s,fast")
    assert fingerprint(read(compared=both)) == fingerprint(read())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"preferences": "better,worse/Ann,Bob/Anne,Bob"}, 'row 1.*"Anne".*Did you mean "Ann"'),
        ({"preferences": "better,worse/Ann,ANN"}, "row 0.*with itself"),
        ({"preferences": "better,worse/Ann,"}, 'row 0: "worse" is empty'),
        ({"preferences": "better,worse,count/Ann,Bob,-1"}, "row 0.*negative"),
        ({"preferences": "better,worse,count/Ann,Bob,0"}, "every count is 0"),
        ({"preferences": "better,worse,weight/Ann,Bob,2"}, 'rename it "count"'),
        ({"preferences": "winner,loser/Ann,Bob"}, 'no column "better".*"winner"'),
        ({"compared": "trajectory,state,action/Ann,s,slow/7,s,slow"}, 'row 0: "ann" names both'),
        ({"compared": "trajectory,state,action/7,s,crawl"}, 'compared, row 0.*"crawl"'),
        ({"compared": None, "demonstrations": None}, "no table gives their steps"),
    ],
)
def test_a_faulty_comparison_is_refused_with_its_row(changes, message):
    with pytest.raises(cb.InputError, match=message):
        read(**{name: text and frame(text) for name, text in changes.items()})
