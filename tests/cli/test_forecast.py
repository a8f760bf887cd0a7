import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracles import random_mdp, random_problem
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app


@pytest.fixture(autouse=True)
def roads(tmp_path, monkeypatch):
    """Two routes, a minute apart, that 30 and 10 trips take: a logit with a closed form."""
    monkeypatch.chdir(tmp_path)
    Path("links.csv").write_text("link,from,to,minutes\nin,o,a,1\n=fast,a,b,2\nslow,a,b,3\n")
    Path("trips.csv").write_text(
        "trip,step,link,count\n1,0,in,30\n1,1,=fast,30\n2,0,in,10\n2,1,slow,10\n"
    )
    Path("demand.csv").write_text("State;Goal;Count\nin;junction b;100\n")
    cb.save(cb.from_network("links.csv", "trips.csv"), "roads")


def run(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line))
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def figure(record, name, of=""):
    return next(row for row in record["summary"] if (row["figure"], row["of"]) == (name, of))


def test_flows_and_their_interval_are_those_of_a_binomial_logit():
    run("fit roads --method causal-maxent --out fit")
    flow = figure(run("forecast roads --fit fit --demand demand.csv --json"), "flow", "=fast")
    log_odds = np.log(3) + 1.959964 * np.sqrt(1 / 30 + 1 / 10) * np.array([0, -1, 1])
    found = [flow[key] for key in ("estimate", "low", "high")]
    assert found == pytest.approx(100 / (1 + np.exp(-log_odds)), rel=1e-4)


@pytest.mark.parametrize("how", ["--close =fast", "--closures closed.csv"])
def test_a_closure_costs_the_log_of_the_share_that_is_left(how):
    Path("closed.csv").write_text("state,action\nin,exit 1\n")
    record = run(f"forecast roads --demand demand.csv {how} --out flows.csv --json")
    assert figure(record, "welfare")["change"] == pytest.approx(100 * np.log(1 / 4), rel=1e-5)
    assert pd.read_csv("flows.csv").set_index("state")["flow"]["slow"] == pytest.approx(100)


@pytest.mark.parametrize(
    "how", ["--weight 'minutes *= 2'", "--weight minutes=-2.1972246", "--weights w.csv"]
)
def test_a_doubled_weight_squares_the_odds(how):
    Path("w.csv").write_text("feature,weight\nminutes,-2.1972246\n")
    record = run(f"forecast roads {how} --json")
    assert figure(record, "flow", "=fast")["change"] == pytest.approx(0.9 - 0.75, rel=1e-4)


def test_a_changed_folder_is_matched_by_label_and_text_stays_text():
    links = pd.read_csv("links.csv").assign(minutes=[1, 3, 3])[::-1]
    cb.save(cb.from_network(links, None), "changed")
    assert "-0.25" in run("forecast roads --model changed --out flows.csv")
    assert "\n=fast" not in Path("flows.csv").read_text()


def test_what_is_not_identified_has_no_interval_and_says_so():
    problem = random_problem(2, count=100, gaps=False).replace(features=None)
    cb.save(problem, "one")
    cb.save(cb.Problem(random_mdp(np.random.default_rng(9), gaps=False)), "other")
    record = run("forecast one --model other --json")
    welfare = figure(record, "welfare")
    assert record["determined"] and not record["welfare_determined"]
    assert welfare["low"] is None and welfare["change_low"] < welfare["change"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--close =fast --close slow", 'no route to "junction b"'),
        ("--close slo", 'Did you mean "slow"'),
        ("--weight minutes", "NAME=2.5"),
        ("--demand links.csv", "state"),
        ("--demand demand.csv --out demand.csv", "input"),
        ("--level 95", "0.95"),
        ("--fit fit --method maxent", "not both"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    assert message in run(f"forecast roads {options} --json", status=2)["error"]


def test_a_stored_fit_is_forecast_over_a_horizon_shorter_than_its_trajectories():
    cb.save(random_problem(0), "one")
    run("fit one --method causal-maxent --out fit")
    record = run("forecast one --fit fit --horizon 2 --json")
    assert sum(row["flow"] for row in record["table"]) == pytest.approx(1 + 0.9)


def test_a_type_of_a_stored_mixture_is_forecast():
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(5), 20, 10, "soft")
    cb.save(problem, "machines")
    mixture = cb.fit_mixture(problem, prior=cb.priors.Gaussian(3), starts=1)
    mixture.save("types")
    record = run("forecast machines --fit types --type 1 --json")
    assert record["welfare"] == pytest.approx(mixture.fits[1].forecast(problem).welfare)
    for option in ("", "--type 2"):
        assert "--type from 0 to 1" in run(f"forecast machines --fit types {option}", 2)


def test_stranded_trips_are_listed_and_can_be_dropped():
    Path("demand.csv").write_text("state,goal,count\nin,junction b,100\n=fast,junction b,7\n")
    line = "forecast roads --demand demand.csv --close =fast --json"
    assert "--stranded drop" in run(line, status=2)["error"]
    record = run(f"{line} --stranded drop")
    assert record["stranded"] == [{"state": "=fast", "goal": "junction b", "count": 7}]
    assert figure(record, "welfare")["change"] == pytest.approx(100 * np.log(1 / 4), rel=1e-5)
    assert record["starts"] == 100
