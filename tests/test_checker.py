import copy
import json
import os
import random
import shutil
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from oracles import Exact, normalised, random_actions, random_mdp

import cvxbirl as cb
from cvxbirl import checker


def certificate(seed, path):
    rng = np.random.default_rng(seed)
    discount = [0.5, 0.9, 1][seed % 3]
    mdp = random_mdp(rng, 3, 2, discount, terminal=int(discount == 1), quarters=True)
    reward = -rng.integers(discount == 1, 3, mdp.shape) * 0.1
    policy = np.eye(2)[cb.plan(mdp, reward).policy]
    if seed % 2:
        policy = (policy + np.eye(2)[random_actions(rng, mdp)]) / 2
    cb.certify(mdp, reward, policy, [None, 0.3][seed % 5 == 0], from_initial=seed % 7 == 0).save(
        path
    )
    return json.loads(path.read_text())


def places(node):
    for name in node if isinstance(node, dict) else range(len(node)):
        yield node, name
        if isinstance(node[name], dict | list):
            yield from places(node[name])


VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    0.5,
    "",
    "0",
    "1",
    "-1",
    "2",
    "3",
    "1/2",
    "1/0",
    "ff",
    "1e9",
    [],
    {},
]
VERDICTS = ["optimal", "near-optimal", "suboptimal", "undecided"]


def mutate(file, dice):
    if dice.random() < 0.25:
        file["verdict"] = dice.choice(VERDICTS)
        file[dice.choice(["regret_lower", "regret_upper", "radius"])] = dice.choice(
            ["0", "0.01", "1"]
        )
        if file["verdict"] == "optimal":
            file.update(regret_lower="0", regret_upper="0", witness=None)
        return
    node, name = dice.choice(list(places(file)))
    kind = dice.random()
    if kind < 0.1:
        del node[name]
    elif kind < 0.2 and isinstance(node, list):
        node.append(copy.deepcopy(node[name]))
    else:
        node[name] = copy.deepcopy(dice.choice(VALUES))


def assert_claim_is_true(file):
    shape = len(file["states"]), len(file["actions"])
    moves = np.zeros((*shape, shape[0]), object) + Fraction(0)
    reward, policy = moves[:, :, 0].copy(), moves[:, :, 0].copy()
    for state, (entries, weights) in enumerate(zip(file["pairs"], file["policy"], strict=True)):
        for (action, paid, total, targets, counts), weight in zip(entries, weights, strict=True):
            moves[state, action, targets] = [Fraction(int(count), int(total)) for count in counts]
            assert moves[state, action].sum() == 1
            reward[state, action], policy[state, action] = Fraction(paid), Fraction(weight)
    exact = Exact(moves, reward, Fraction(file["discount"]))
    values = exact.values(normalised(policy))
    if values is None:  # a policy may never end in states that it never reaches
        assert file["initial"] is not None
        return
    losses = exact.best() - values
    start = file["initial"] and normalised(np.array([Fraction(x) for x in file["initial"]]))
    regret = losses.max() if start is None else start @ losses
    assert Fraction(file["regret_lower"]) <= regret <= Fraction(file["regret_upper"] or 10**9)
    assert regret == 0 or file["verdict"] != "optimal"
    assert regret > 0 or file["verdict"] != "suboptimal"
    if file["verdict"] == "near-optimal":
        assert regret <= Fraction(file["tolerance"] or "1e-9")
    if file["radius"] is not None and start is None:
        gains = exact.gains(values)
        assert (gains[gains < 0] <= -2 * Fraction(file["radius"])).all()


def test_no_mutation_makes_the_checker_crash_or_accept_a_false_claim(tmp_path):
    dice, path, outcomes = random.Random(0), tmp_path / "proof.json", []
    for seed in range(60):
        original = certificate(seed, path)
        for _ in range(150):
            file = copy.deepcopy(original)
            for _ in range(dice.choice([1, 1, 2])):
                mutate(file, dice)
            path.write_text(json.dumps(file))
            outcomes.append(checker.main([str(path)]))
            if outcomes[-1] == 0:
                assert_claim_is_true(file)
    assert min(outcomes.count(status) for status in (0, 1, 2)) > 300


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "[" * 1_000_000,
        lambda text: text.replace('"1/2"', '"1e999999999"', 1),
        lambda text: text.replace('"1/2"', f'"{"9" * 1_000_000}"', 1),
        lambda text: text.replace('"version": 1', f'"version": {"9" * 1_000_000}'),
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"version": 1', '"version": 1, "verdict": "optimal"'),
        lambda text: text[:-20],
    ],
)
def test_absurd_files_are_unreadable(damage, tmp_path):
    path = tmp_path / "proof.json"
    certificate(0, path)
    path.write_text(damage(path.read_text()))
    assert checker.main([str(path)]) == 2


def test_a_copy_runs_alone_without_site_packages(tmp_path):
    script, path = shutil.copy(checker.__file__, tmp_path), tmp_path / "proof.json"
    file = certificate(2, path)

    def status():
        return subprocess.run([sys.executable, "-IS", script, path], capture_output=True).returncode

    assert status() == 0
    path.write_text(json.dumps(file | {"regret_lower": "1000"}))
    assert status() == 1
    path.unlink()
    assert status() == 2


@pytest.mark.parametrize("failure", [MemoryError, ZeroDivisionError, AttributeError])
def test_a_check_that_cannot_finish_does_not_call_the_proof_invalid(failure, tmp_path, monkeypatch):
    def fail(_):
        raise failure

    certificate(2, tmp_path / "proof.json")
    monkeypatch.setattr(checker, "check", fail)
    assert checker.main([str(tmp_path / "proof.json")]) == 2


@pytest.mark.parametrize("buffering", [[], ["-u"]])
def test_a_closed_pipe_does_not_call_the_proof_invalid(buffering, tmp_path):
    certificate(2, tmp_path / "proof.json")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-IS", *buffering, checker.__file__, tmp_path / "proof.json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode > 1 and b"unchecked: BrokenPipeError" in done.stderr
