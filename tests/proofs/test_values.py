"""Values, relative tolerances, and the policy that `certify` finds by itself."""

import json
from collections import Counter
from fractions import Fraction
from math import inf

import gymnasium
import numpy as np
import pytest
import scipy.sparse as sp
from corners import own_and_best
from oracles import Exact, random_actions, random_mdp
from totals import Totals, looping_case

import cvxbirl as cb
from cvxbirl import checker


def check_case(seed, path):
    """Compare the values, the optimum and a relative verdict with enumeration."""
    mdp, reward, policy = looping_case(seed)
    mdp = mdp.replace(discount=[1, 1, 0.9][seed % 3])
    exact = Exact.of(mdp, reward)
    if mdp.discount == 1 and Totals(exact).refusal(mdp.endless):
        return "refused"
    own, best = own_and_best(exact, policy, mdp.endless)
    from_initial, share = seed % 4 == 0, [0.1, 1][seed % 2]
    optimum = cb.certify(mdp, reward, from_initial=from_initial)
    assert optimum.verdict == "optimal"
    assert (own_and_best(exact, optimum.policy, mdp.endless)[0] == best).all()
    found = cb.certify(mdp, reward, policy, relative_tolerance=share, from_initial=from_initial)
    for certificate, value in ((optimum, best[-1]), (found, own[-1])):
        assert certificate.value_lower <= value <= certificate.value_upper
        assert certificate.exact_value == (None if value == -inf else value)
        certificate.save(path)
        claim = cb.verify(path, cb.Problem(mdp, reward=reward, policy=certificate.policy))
        for name in ("verdict", "value_lower", "value_upper", "exact_value"):
            assert getattr(claim, name) == getattr(certificate, name)
    counted = slice(-1, None) if from_initial else slice(None)
    met = (best - own <= Fraction(str(share)) * abs(best))[counted].all()
    assert found.verdict in (("optimal", "near-optimal") if met else ("suboptimal",))
    return found.verdict if own[-1] > -inf else "ruinous"


def test_values_optima_and_relative_verdicts_agree_with_enumeration(tmp_path):
    kinds = Counter(check_case(seed, tmp_path / "proof.json") for seed in range(100))
    assert len(kinds) == 5, kinds


def test_a_stuck_policy_has_a_value_from_a_start_that_it_leaves(tmp_path):
    moves = np.zeros((3, 2, 3))
    moves[:2, 0, 2] = moves[:2, 1, 1] = 1
    found = cb.certify(cb.MDP(moves, 1, [1, 0, 0], [2]), [-2, -1, 0], [0, 1, 0])
    found.save(tmp_path / "proof.json")
    assert (found.regret_lower, cb.verify(tmp_path / "proof.json").exact_value) == (inf, -2)


def test_the_frozen_lake_is_worth_14_in_17():
    mdp, reward = cb.from_gymnasium(gymnasium.make("FrozenLake-v1"), discount=1)
    found = cb.certify(mdp, reward)
    assert found.exact_value == Fraction(14, 17) and "exactly 14/17 (0.823529412)" in str(found)


def test_the_optimum_takes_a_gain_that_floats_cannot_see():
    mdp = cb.MDP(np.ones((1, 3, 1)), 0.5)
    found = cb.certify(mdp, [[1, 1 + 2e-16, -1]])
    assert (found.verdict, found.policy.tolist()) == ("optimal", [1])
    assert cb.certify(mdp, [[1, 1 + 2e-16, -1]], [0]).limit.kind == "rounding"


def test_the_optimum_of_a_slippery_grid_is_exact(tmp_path):
    mdp = cb.worlds.gridworld(12, 0.3, 0.001).mdp
    found = cb.certify(mdp, np.eye(144)[7])
    found.save(tmp_path / "proof.json")
    assert cb.verify(tmp_path / "proof.json").verdict == "optimal"


def test_every_way_to_the_corner_of_a_large_grid_ties(tmp_path):
    mdp = cb.worlds.gridworld(40, slip=0.3).mdp.replace(discount=1, terminal=[0])
    reward = np.eye(1600)[0]
    found = cb.certify(mdp, reward, cb.plan(mdp, reward).policy, budget=1)
    found.save(tmp_path / "proof.json")
    assert (found.verdict, cb.verify(tmp_path / "proof.json").exact_value) == ("optimal", 1)


def test_values_that_agree_to_a_hundred_digits_are_told_apart():
    # Two mirrored rings. One state pays, and at discount 0.1 that fades fast beside a constant.
    size = 120
    ring = sp.csr_array(np.roll(np.eye(size), 1, axis=1))
    both = [sp.kron(sides, ring).toarray() for sides in (np.eye(2), np.eye(2)[::-1])]
    mdp = cb.MDP(np.stack(both, axis=1), 0.1, np.eye(2 * size)[1])
    found = cb.certify(mdp, np.tile(1 + np.eye(size)[0], 2), budget=1)
    tenth = Fraction(1, 10)
    assert found.verdict == "optimal"
    assert found.exact_value == Fraction(10, 9) + tenth ** (size - 1) / (1 - tenth**size)


def test_a_penalty_on_an_unused_action_does_not_widen_rounding(tmp_path):
    path = tmp_path / "proof.json"
    mdp, reward = cb.MDP(np.ones((1, 3, 1)), 0.9999), [[1e10, 1e10 + 1, -1e30]]
    found = cb.certify(mdp, reward, [0])
    assert found.verdict == "suboptimal"
    found.save(path)
    file = json.loads(path.read_text()) | {"verdict": "near-optimal", "witness": None}
    file["proof"]["size"] = file["proof"]["exact"]
    with pytest.raises(checker.Invalid, match="more than rounding"):
        checker.check(file)


def test_many_denominators_stay_exact_and_small(tmp_path):
    rng = np.random.default_rng(0)
    bottoms = rng.integers(2, 10**5, (2, 30))
    moves = np.zeros((31, 1, 31))
    moves[np.arange(30), 0, np.arange(1, 31)] = 1 / bottoms[0]
    moves[np.arange(30), 0, np.arange(30)] = (bottoms[0] - 1) / bottoms[0]
    mdp = cb.MDP(moves, 1, np.eye(31)[0], [30])
    reward = np.append(1 / bottoms[1], 1 / 7)
    cb.certify(mdp, reward).save(tmp_path / "proof.json")
    expected = sum(map(Fraction, *bottoms.tolist())) + Fraction(1, 7)
    assert (
        cb.verify(tmp_path / "proof.json", cb.Problem(mdp, reward=reward)).exact_value == expected
    )


def test_an_exact_value_out_of_reach_is_none_and_still_bounded():
    rng = np.random.default_rng(0)
    mdp, reward = random_mdp(rng, 60, 2), rng.random(60)
    policy = random_actions(rng, mdp)
    found = cb.certify(mdp, reward, policy, budget=3)
    assert found.exact_value is None and "value from the initial distribution is betw" in str(found)
    value = cb.certify(mdp, reward, policy).exact_value
    assert found.value_lower <= value <= found.value_upper < found.value_lower + 1e-14
    assert float(value) == pytest.approx(cb.evaluate(mdp, reward, policy).mean())


def test_a_version_1_proof_still_matches_a_problem_with_thirds(tmp_path):
    # Version 1 read a third as its decimal, so this is the model that it held.
    path, third = tmp_path / "proof.json", Fraction("0.3333333333333333")
    mdp = cb.MDP(np.ones((1, 1, 1)), 0)
    cb.certify(mdp, [1]).save(path)
    file = json.loads(path.read_text()) | {"version": 1}
    file["pairs"][0][0][1] = str(third)
    vector = {"denominator": f"{third.denominator:x}", "numerators": [f"{third.numerator:x}"]}
    path.write_text(json.dumps(file | {"proof": {"low": vector, "high": vector}}))
    claim = cb.verify(path, cb.Problem(mdp, reward=[1 / 3]))
    assert (claim.matches, claim.value_upper, claim.exact_value) == (("model", "reward"), inf, None)
