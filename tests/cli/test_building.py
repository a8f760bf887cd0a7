import json
import shlex

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli import building

app = typer.Typer()
app.command()(building.panel)
app.command()(building.network)
PANEL = "panel vans.csv --out vans --id van --time month --choice did --discount 0.9 --json"


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vans.csv").write_text(
        "Van;Month;Wear;Depot;Did\na;2020-12;0,1;north;keep\na;2021-01;0,3;north;renew\n"
        "a;2021-02;0,05;north;keep\nb;2021-01;0,1;south;keep\n"
    )
    (tmp_path / "links.csv").write_text("link,from,to,length\n1,a,b,2\n2,b,c,3\n")
    (tmp_path / "trips.csv").write_text("trip,step,link\nx,0,1\nx,1,2\n")


def run(line):
    result = CliRunner().invoke(app, shlex.split(line))
    return result.exit_code, json.loads(result.stdout)


def test_a_panel_with_features_in_words_becomes_a_folder():
    status, record = run(
        f"{PANEL} --state depot --state wear=0:0.4:0.1 --feature 'price=-1 if renew' "
        "--feature 'upkeep = -100 * wear^2 if keep' --feature 'upkeep=depot=south*0.5'"
    )
    assert (status, record["states"], record["features"]) == (0, 8, ["price", "upkeep"])
    problem, wear = cb.load("vans"), np.tile([0.05, 0.15, 0.25, 0.35], 2)
    assert problem.demos.state.tolist() == [1, 3, 0, 5]
    expected = np.column_stack([-100 * wear**2, np.full(8, -7)]) + np.repeat([[0], [0.5]], 4, 0)
    assert problem.features.reward(np.array([7, 1])) == pytest.approx(expected)


@pytest.mark.parametrize(
    "options, message",
    [
        ("--state wear=0:1:0.3", "divides the range"),
        ("--state wear=0:1:1e-12", "at most"),
        ("--state wear=0,1 --feature \"x=open('made', 'w')\"", "not a number or a column"),
        ("--state wear=0,1 --feature 'x=1 if renw'", 'Did you mean "renew"'),
        ("--state wear=0,1 --feature 'x=wear**2'", "use ^"),
        ("--state depot --feature x=depot", "holds text"),
        ("--state depot --law depot", "like demand=demand"),
        ("--state depot --law depot= --law depot=choice", "twice"),
        ("--state depot --feature x=depot=west", 'no state has the value "west"'),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(options, message, tmp_path):
    status, record = run(f"{PANEL} {options}")
    assert status == 2 and message in record["error"]
    assert len(list(tmp_path.iterdir())) == 3


def test_a_network_becomes_a_folder_but_never_in_place_of_its_input(tmp_path):
    status, record = run("network links.csv trips.csv --out roads --json")
    assert (status, record["decisions"]) == (0, 2)
    assert cb.load("roads").mdp.states == ("1", "2", "junction b", "junction c")
    (tmp_path / "links.csv").replace(tmp_path / "roads" / "features.csv")
    status, record = run("network roads/features.csv trips.csv --out roads --json")
    assert status == 2 and "input's own files" in record["error"]
    assert (tmp_path / "roads" / "features.csv").read_text().startswith("link")


def test_the_period_is_a_frequency_or_a_number(tmp_path):
    for times, period in ((["2021-03-05", "2021-03-08", "2021-03-10"], "B"), ([0, 0.5, 1.5], 0.5)):
        rows = "".join(f"a,{time},0,keep\n" for time in times)
        (tmp_path / "vans.csv").write_text("van,month,wear,did\n" + rows)
        assert run(f"{PANEL} --state wear --period {period}")[0] == 0
        assert cb.load("vans").demos.step.tolist() == [0, 1, 3]


def test_laws_clusters_and_gaps_are_options(tmp_path):
    _, record = run(
        f"{PANEL} --state wear=0,0.2,1 --unseen open --law 'wear = choice' --cluster depot"
    )
    assert any('"wear" depends on "choice" (certain, as set)' in note for note in record["notes"])
    assert cb.load("vans").demos.clusters.tolist() == ["north", "south"]
    (tmp_path / "trips.csv").write_text("trip,step,link,driver\nx,0,1,p\nx,1,1,p\nx,2,2,p\n")
    line = "network links.csv trips.csv --out roads --cluster driver --json"
    assert "--gaps skip" in run(line)[1]["error"]
    assert run(f"{line} --gaps skip")[1]["decisions"] == 2
    assert cb.load("roads").demos.clusters.tolist() == ["p"]
