import copy
import json
import os
import random
import shutil
import subprocess
import sys
from fractions import Fraction
from math import inf

import numpy as np
import pytest
from corners import corner_of_file, interval_case, mean, own_and_best
from oracles import Exact, normalised, random_actions, random_mdp
from totals import Chain, Totals, looping_case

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


def assert_value_is_true(file, values):
    value = mean(values, file["start"])
    assert file["value_lower"] is None or Fraction(file["value_lower"]) <= value
    if file["value_upper"] is not None:
        assert value <= (-inf if file["value_upper"] == "-inf" else Fraction(file["value_upper"]))
    assert not file["exact_value"] or value == Fraction(*(int(n, 16) for n in file["exact_value"]))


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
    if exact.discount < 1:
        losses = exact.best() - values
    else:
        totals = Totals(exact)
        assert totals.best_mean < 0 or file["endless"] == "forbidden"
        losses = totals.losses(normalised(policy), file["endless"])
        values = Chain(exact, normalised(policy)).values(file["endless"])
    assert_value_is_true(file, values)
    start = file["initial"] and normalised(np.array([Fraction(x) for x in file["initial"]]))
    regret = losses.max() if start is None else start[start > 0] @ losses[start > 0]
    assert (inf if file["regret_lower"] == "inf" else Fraction(file["regret_lower"])) <= regret
    assert file["regret_upper"] is None or regret <= Fraction(file["regret_upper"])
    assert file["witness"] is None or losses[file["witness"][0]] > 0
    assert regret == 0 or file["verdict"] != "optimal"
    assert regret > 0 or file["verdict"] != "suboptimal"
    if file["verdict"] == "near-optimal":
        assert_near(file, values, values + losses)
    if file["radius"] is not None and start is None:
        gains = exact.gains(values)
        assert (gains[gains < 0] <= -2 * Fraction(file["radius"])).all()


def assert_near(file, own, best):
    if file["initial"]:
        own, best = (np.array([mean(values, file["initial"])]) for values in (own, best))
    amount, share = (Fraction(file[key] or 0) for key in ("tolerance", "relative_tolerance"))
    assert (best - own <= np.maximum(amount or Fraction("1e-9"), share * abs(best))).all()


def is_new(file, seen):
    """Whether this claim has yet to be compared with enumeration."""
    before = len(seen)
    seen.add(json.dumps(file | {"proof": None, "states": None, "actions": None}))
    return len(seen) > before


def test_no_mutation_makes_the_checker_crash_or_accept_a_false_claim(tmp_path):
    dice, path, outcomes = random.Random(0), tmp_path / "proof.json", []
    for seed in range(60):
        original, seen = certificate(seed, path), set()
        for _ in range(150):
            file = copy.deepcopy(original)
            for _ in range(dice.choice([1, 1, 2])):
                mutate(file, dice)
            path.write_text(json.dumps(file))
            outcomes.append(checker.main([str(path)]))
            if outcomes[-1] == 0 and is_new(file, seen):
                assert_claim_is_true(checker.check_file(path))
    assert min(outcomes.count(status) for status in (0, 1, 2)) > 300


def forge_claim(file, dice):
    """Another claim about the value, or about a tolerance."""
    numbers = ["-2", "-1", "-1/2", "0", "1/2", "1"]
    changes = [
        {"value_lower": dice.choice(numbers)},
        {"value_upper": dice.choice([*numbers, "-inf", "-inf"])},
        {"exact_value": [dice.choice(["-1", "0", "1"]), "1"]},
        {"value_lower": None, "value_upper": None, "exact_value": None},
        {"verdict": "near-optimal", "relative_tolerance": dice.choice(["1/10", "1/2", "1"])},
        {"start": [dice.choice("01") for _ in file["start"]], "initial": None},
    ]
    file.update(dice.choice(changes))


def forge(file, dice):
    """One change that leaves the file well formed, so that only the argument can refuse it."""
    size, proof = len(file["states"]), file["proof"]
    state = dice.choice([state for state in range(size) if file["pairs"][state]])
    pairs, kind = file["pairs"][state], dice.randrange(10)
    if kind == 0:
        file["endless"] = dice.choice(["allowed", "forbidden"])
    elif kind == 1:
        file.update(verdict="optimal", regret_lower="0", regret_upper="0", witness=None)
    elif kind == 2:
        file.update(verdict="suboptimal", regret_lower="inf", regret_upper=None, radius=None)
        file["witness"] = dice.choice([None, [state, dice.choice(pairs)[0]]])
        proof.setdefault("rival", [["1"] * len(entries) for entries in file["pairs"]])
    elif kind == 3:
        dice.choice(pairs)[1] = dice.choice(["0", "0", "1", "-1"])
    elif kind == 4:
        dice.choice(pairs)[2:] = "1", [dice.randrange(size)], ["1"]
    elif kind == 5:
        policies = [file["policy"], *(proof[n] for n in ("rival", "completion") if n in proof)]
        dice.choice(policies)[state] = [dice.choice("01") for _ in pairs]
    elif kind == 6:
        for name in ("rank", "potential"):
            numbers = [dice.choice("012") if entries else "0" for entries in file["pairs"]]
            proof[name] = {"denominator": "1", "numerators": numbers}
    elif kind == 7:
        for name in sorted({"low", "high", "exact", "floor", "ceiling"} & set(proof)):
            proof[name]["numerators"][state] = "0"
    else:
        forge_claim(file, dice)


def forgeries_that_pass(seed, path, count):
    mdp, reward, policy = looping_case(seed)
    try:
        policy = policy if seed % 3 else cb.plan(mdp, reward).policy
        cb.certify(mdp, reward, policy, from_initial=seed % 4 == 0).save(path)
    except cb.InputError:
        return
    text, dice, seen = path.read_text(), random.Random(seed), set()
    for _ in range(count):
        file = json.loads(text)
        for _ in range(dice.choice([1, 2, 3])):
            forge(file, dice)
        try:
            checker.check(file)
        except checker.Invalid:
            continue
        if is_new(file, seen):
            yield file


def test_no_forgery_about_policies_that_never_end_proves_a_false_claim(tmp_path):
    path = tmp_path / "proof.json"
    passed = [file for seed in range(80) for file in forgeries_that_pass(seed, path, 30)]
    for file in passed:
        assert_claim_is_true(file)
    assert 200 < len(passed) < 1200


def forge_intervals(file, dice):
    """One change to a proof within intervals that leaves it well formed."""
    size, proof = len(file["states"]), file["proof"]
    state = dice.choice([state for state in range(size) if file["pairs"][state]])
    moves, kind = dice.choice(file["pairs"][state])[1], dice.randrange(9)
    if kind == 0:
        dice.choice(moves)[1:3] = "0", dice.choice(["1/2", "1"])
    elif kind == 1:
        dice.choice(moves)[3:] = sorted(dice.choices(["-1", "0", "0", "1"], k=2), key=int)
    elif kind == 2:
        moves.append([dice.choice([None, state, 0]), "0", dice.choice(["1/8", "1"]), "0", "0"])
    elif kind == 3:
        file.update(verdict="optimal", regret_lower="0", regret_upper="0", witness=None)
        proof["losses"] = {"denominator": "1", "numerators": ["0"] * size}
    elif kind == 4 and file["endless"]:
        file["endless"] = "allowed"
    elif kind == 5:
        file["policy"][state] = [dice.choice("01") for _ in file["pairs"][state]]
    elif kind == 6 and proof:
        del proof[dice.choice(sorted(proof))]
    elif kind == 7:
        file["witness"] = [state, dice.choice(file["pairs"][state])[0]]
    else:
        forge_claim(file, dice)


def assert_claim_is_true_at_a_corner(file, dice):
    exact = corner_of_file(dice, file)
    policy = np.zeros(exact.reward.shape, object) + Fraction(0)
    for state, (entries, weights) in enumerate(zip(file["pairs"], file["policy"])):
        policy[state, [action for action, _ in entries]] = list(map(Fraction, weights))
    if not {"low", "high"} & set(file["proof"]):
        claims = ("value_lower", "value_upper", "exact_value", "witness")
        assert not any(file[key] for key in claims)
        assert file["regret_upper"] is None
        return
    own, best = own_and_best(exact, normalised(policy), file["endless"])
    assert_value_is_true(file, own)
    if best is None:
        assert file["regret_upper"] is None or Totals(exact).best_mean == 0
        return
    regret = mean(best - own, file["initial"]) if file["initial"] else (best - own).max()
    assert Fraction(file["regret_lower"]) <= regret <= Fraction(file["regret_upper"] or regret)
    assert file["witness"] is None or (best - own)[file["witness"][0]] > 0
    if file["verdict"] == "near-optimal":
        assert_near(file, own, best)


def interval_forgeries_that_pass(seed, path, count):
    mdp, reward, policy, intervals = interval_case(seed)
    try:
        cb.certify(mdp, reward, policy, within=intervals, from_initial=seed % 3 == 0).save(path)
    except cb.InputError:
        return 0
    text, dice, seen = path.read_text(), random.Random(seed), set()
    for _ in range(count):
        file = json.loads(text)
        for _ in range(dice.choice([1, 2])):
            forge_intervals(file, dice)
        try:
            checker.check(file)
        except checker.Invalid:
            continue
        if is_new(file, seen):
            assert_claim_is_true_at_a_corner(file, dice)
    return len(seen)


def test_no_forgery_within_intervals_proves_a_false_claim(tmp_path):
    path = tmp_path / "proof.json"
    assert 50 < sum(interval_forgeries_that_pass(seed, path, 20) for seed in range(30)) < 400


def test_the_pairs_are_read_from_the_disk_and_any_other_layout_means_the_same(tmp_path):
    path = tmp_path / "proof.json"
    file = certificate(2, path)
    text = path.read_text()
    streamed = checker.check_file(path)["pairs"]
    assert not isinstance(streamed, list) and list(streamed) == file["pairs"]
    for other in (text.replace("\n", "\r\n"), *(json.dumps(file, indent=n) for n in (0, 2))):
        path.write_bytes(other.encode())
        assert list(checker.check_file(path)["pairs"]) == file["pairs"]
    path.write_text(text.replace("\n]\n}", '\n],\n"verdict": "suboptimal"\n}'))
    assert checker.main([str(path)]) == 2


@pytest.mark.parametrize(
    ("reward", "cause"), [([[0, -1], [0, -1]], "may gain"), ([[1, -5], [-1, -6]], "may not lose")]
)
def test_a_proof_among_policies_that_end_does_not_pass_for_all(reward, cause, tmp_path):
    moves, path = np.zeros((3, 2, 3)), tmp_path / "proof.json"
    moves[0, 0, 1] = moves[1, 0, 0] = moves[:2, 1, 2] = 1
    mdp = cb.MDP(moves, 1, terminal=[2], endless="forbidden")
    cb.assert_optimal(mdp, [*reward, [0, 0]], [1, 1, 0]).save(path)
    file = json.loads(path.read_text()) | {"endless": "allowed"}
    file["proof"]["rank"] = {"denominator": "1", "numerators": ["1", "1", "0"]}
    file["proof"]["potential"] = {"denominator": "1", "numerators": ["1", "0", "0"]}
    with pytest.raises(checker.Invalid, match=cause):
        checker.check(file)


def as_version_1(file, path):
    del file["endless"]
    file["proof"].pop("duration", None)
    path.write_text(json.dumps(file | {"version": 1}))
    return cb.verify(path)


def test_a_version_1_proof_at_discount_1_is_among_policies_that_end(tmp_path, capsys):
    path = tmp_path / "proof.json"
    mdp = cb.MDP([[[0.999, 0.001]] * 2, [[0, 0]] * 2], 1, terminal=[1])
    cb.certify(mdp, [[1, 1 + 5e-11], [0, 0]], [0, 0]).save(path)
    claim = as_version_1(json.loads(path.read_text()), path)
    assert claim.verdict == "near-optimal" and "among policies that end" in str(claim)
    assert checker.main([str(path)]) == 0 and "among policies that end" in capsys.readouterr().out
    with pytest.raises(cb.InvalidCertificateError, match="another problem: endless"):
        cb.verify(path, cb.Problem(mdp.replace(endless="allowed")))


def test_a_huge_regret_is_not_rounding_in_either_version(tmp_path):
    path = tmp_path / "proof.json"
    cb.certify(cb.MDP(np.ones((1, 2, 1)), 0.9999), [[1e10, 1e10 + 1]], [0]).save(path)
    file = json.loads(path.read_text()) | {"verdict": "near-optimal", "witness": None}
    file["proof"]["size"] = file["proof"]["low"]
    with pytest.raises(checker.Invalid, match="more than rounding"):
        checker.check(file)
    assert as_version_1(file, path).verdict == "suboptimal"


def test_a_reader_meets_everything_else_before_the_pairs_which_come_a_state_to_a_line(tmp_path):
    file = certificate(2, tmp_path / "proof.json")
    head, pairs = (tmp_path / "proof.json").read_text().split(',\n"pairs": [\n')
    assert json.loads(head + "}") | {"pairs": file["pairs"]} == file
    assert [json.loads(line.rstrip(",")) for line in pairs.splitlines()[:-2]] == file["pairs"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "[" * 1_000_000,
        lambda text: text.replace('"1/2"', '"1e999999999"', 1),
        lambda text: text.replace('"1/2"', f'"{"9" * 1_000_000}"', 1),
        lambda text: text.replace('"version": 2', f'"version": {"9" * 1_000_000}'),
        lambda text: text.replace('"version": 2', '"version": 3'),
        lambda text: text.replace('"version": 2', '"version": 2, "value": "1"'),
        lambda text: text.replace('"version": 2', '"version": 2, "verdict": "optimal"'),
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
