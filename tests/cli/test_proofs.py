import json
from fractions import Fraction
from importlib.util import find_spec

import numpy as np
import pytest
from oracles import DATA, needs_data
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app

needs_storm = pytest.mark.skipif(not find_spec("stormpy"), reason="stormpy is absent")


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def road(tmp_path):
    """To hurry crashes one time in ten, and to take care one time in a thousand."""
    moves = np.zeros((3, 2, 3))
    moves[0] = [[0, 0.9, 0.1], [0, 0.999, 0.001]]
    mdp = cb.MDP(moves, 1, [1, 0, 0], [1, 2], ["road", "home", "crash"], ["hurry", "care"])
    cb.save(cb.Problem(mdp, reward=[0, 0, -1]), tmp_path / "road")
    return tmp_path / "road"


@pytest.mark.parametrize(
    ("options", "outcome", "status"),
    [
        ("--at-most 0.001", "proved", 0),
        ("--at-least 1/1000 --at-most 1e-3", "proved", 0),
        ("--at-most 0.00099999999999999999999", "refuted", 1),
        ("--at-least 0.002", "refuted", 1),
        ("--at-most 0.001 --within-probability 0.0005", "undecided", 3),
        ("--at-most 0.002 --within-probability 0.0005", "proved", 0),
        ("--at-most 0.2 --within-probability 0.1", "proved", 0),
        ("--at-most 0.2 --within-probability 0.1 --tolerance 0.001", "proved", 3),
        ("--at-most 0.0001 --within-probability 0.0005", "refuted", 1),
    ],
)
def test_a_gate_on_the_least_chance_sets_the_status(road, options, outcome, status):
    question = "certify", road, "--reach", "crash", "--minimise", *options.split()
    assert run(*question, "--json", status=status)["gate"] == outcome
    assert f"is {outcome}." in run(*question, status=status)


def test_a_policy_that_was_found_can_be_written_judged_and_verified(road, tmp_path):
    policy, proof = tmp_path / "policy.csv", tmp_path / "proof.json"
    record = run("certify", road, "--policy-out", policy, "--out", proof, "--json")
    assert record["exact_value"] == "-1/1000" and "road,care" in policy.read_text()
    assert run("verify", proof, "--problem", road, "--policy", policy, "--json")["valid"]
    (road / "policy.csv").write_text("state,action\nroad,hurry\n")
    run("certify", road, "--at-least", "-0.5", status=1)
    run("certify", road, "--at-least", "-0.5", "--relative-tolerance", 99)
    run("certify", road, "--relative-tolerance", 98.9, status=1)
    run("certify", road, "--best")
    run("verify", proof, "--problem", road, status=1)
    run("verify", proof, "--problem", road, "--best")


def test_intervals_come_from_a_table(road, tmp_path):
    table = tmp_path / "intervals.csv"
    rows = ["hurry,home,0,1", "hurry,crash,0.1,0.2", "care,home,0,1", "care,crash,0.001,0.01"]
    table.write_text("state,action,next_state,low,high\n" + "".join(f"road,{r}\n" for r in rows))
    record = run("certify", road, "--within", table, "--within-reward", 0, "--json")
    assert (record["verdict"], record["intervals"]) == ("optimal", True)
    assert [record["value_lower"], record["value_upper"]] == pytest.approx([-0.01, -0.001])
    table.write_text(table.read_text().replace("0.1,0.2", "0.3,0.2"))
    assert "line 3" in run("certify", road, "--within", table, status=2)


def test_a_gate_on_an_estimate_is_about_the_real_process(tmp_path):
    steps = "".join(f"{n},0,road,go\n{n},1,{'home' if n else 'crash'},\n" for n in range(100))
    (tmp_path / "demonstrations.csv").write_text("trajectory,step,state,action\n" + steps)
    (tmp_path / "problem.toml").write_text('discount = 1\nterminal = ["home", "crash"]\n')
    question = "certify", tmp_path, "--estimate", "--reach", "crash"
    (tmp_path / "initial.csv").write_text("state,probability\nroad,1\n")
    record = run(*question, "--at-most", 0.02, "--json", status=3)
    assert record["value_upper"] < 0.02 < record["within"]["value_upper"]
    assert "in the real process is at most 0.3 is proved" in run(*question, "--at-most", 0.3)
    surer = run(*question, "--within-level", 0.999, "--json")
    assert surer["value_upper"] > record["within"]["value_upper"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--at-most lots", "must be a number"),
        ("--at-most 1e999999999", "must be a number"),
        ("--at-least 2 --at-most 1", "no value could pass"),
        ("--minimise", "need --reach"),
        ("--reach crsh", "crash"),
        ("--constants K=2", "PRISM"),
        ("--within-level 0.95", "not estimated"),
        ("--within-level 0.95 --within-probability 0.1", "only one"),
    ],
)
def test_a_wrong_option_is_bad_input(road, options, cause):
    assert cause in run("certify", road, *options.split(), "--json", status=2)["error"]


@needs_data
@needs_storm
def test_a_prism_file_gives_values_in_the_propertys_own_sign(tmp_path):
    model, proof = DATA / "qcomp" / "consensus.2.prism", tmp_path / "proof.json"
    asked = "--constants", "K=2", "--property", 'Pmin=? [F "finished"&"all_coins_equal_1"]'
    printed = run("certify", model, *asked, "--at-least", 0.38, "--out", proof)
    assert "exactly 49/128" in printed and "opposite sign" not in printed
    assert run("verify", proof, "--problem", model, *asked, "--json")["exact_value"] == "49/128"
    record = run("certify", model, *asked, "--at-most", 0.38, "--json", status=1)
    assert record["value_lower"] == record["value_upper"] == 49 / 128
    assert "--property" in run("certify", model, status=2)


@needs_data
@needs_storm
@pytest.mark.parametrize(
    ("model", "constants", "asked", "answer"),
    [
        ("consensus.2", "K=2", 'R{"steps"}max=? [F "finished"]', "75"),
        ("wlan.0", "COL=0", 'R{"cost"}min=? [F s1=12 & s2=12]', "7625"),
        ("csma.2-4", "", 'R{"time"}min=? [F "all_delivered"]', "75.6507832907687"),
    ],
)
def test_benchmark_models_give_storms_answers(model, constants, asked, answer):
    path = DATA / "qcomp" / f"{model}.prism"
    record = run("certify", path, "--constants", constants, "--property", asked, "--json")
    assert (record["verdict"], float(Fraction(record["exact_value"]))) == ("optimal", float(answer))
