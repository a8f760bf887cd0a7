import pickle
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from oracles import Exact, fractions, normalised, random_actions, random_mdp

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.proofs import bracket


def tiny_case(seed):
    """Small whole rewards and quarters make ties common."""
    rng = np.random.default_rng(seed)
    discount = rng.choice([0, 0.5, 0.9, 0.9999, 1])
    terminal = int(discount == 1 or rng.random() < 0.3)
    mdp = random_mdp(rng, rng.integers(2, 5), rng.integers(2, 4), discount, terminal, quarters=True)
    mdp = mdp.replace(endless="forbidden")
    shape = mdp.shape if rng.random() < 0.6 else mdp.n_states
    reward = rng.integers(-2, 1 if discount == 1 else 2, shape) * rng.choice([1, 0.1, 1e-9, 1e9])
    if discount == 1 and reward.ndim == 1:
        reward[0] = 1
    policy = np.eye(mdp.n_actions)[cb.plan(mdp, reward).policy]
    kind = rng.integers(4)
    if kind == 1:
        q = cb.plan(mdp, reward).q
        policy = normalised(1.0 * np.isclose(q, q.max(axis=1, keepdims=True), 1e-12, 0))
    elif kind > 1:
        policy = (policy + 3 * np.eye(mdp.n_actions)[random_actions(rng, mdp)]) / 4
    return mdp, reward, policy


@pytest.mark.parametrize("block", range(4))
def test_verdicts_and_bounds_agree_with_enumeration_in_fractions(block, tmp_path):
    seen = set()
    for seed in range(500 * block, 500 * block + 500):
        mdp, reward, policy = tiny_case(seed)
        exact, from_initial = Exact.of(mdp, reward), seed % 4 == 0
        if from_initial:
            mdp = mdp.replace(initial=np.eye(mdp.n_states)[-1])
        values = exact.values(policy)
        losses = exact.best() - values
        regret = losses[-1] if from_initial else losses.max()
        tolerance = 0 if seed % 3 else None
        found = cb.certify(mdp, reward, policy, tolerance, from_initial=from_initial)
        seen.add(found.verdict)
        assert Fraction(found.regret_lower) <= regret <= Fraction(found.regret_upper), seed
        assert (found.verdict == "optimal") == (regret == 0), seed
        if found.verdict == "near-optimal":
            assert tolerance is None and regret < 1e-8 * np.abs(reward).max(), seed
        elif regret:
            assert found.verdict == "suboptimal", seed
            assert found.regret_upper <= found.regret_lower * (1 + 1e-6), seed
            gains = exact.gains(values)
            assert from_initial or gains[found.witness] >= gains.max() * (1 - 1e-9), seed
        found.save(tmp_path / "proof.json")
        claim = cb.verify(tmp_path / "proof.json", cb.Problem(mdp, reward=reward, policy=policy))
        assert claim.verdict == found.verdict
    assert {"optimal", "suboptimal"} <= seen


def two_arms(discount=0.5):
    return cb.MDP(np.ones((1, 2, 1)), discount, states=["here"], actions=["stay", "switch"])


def test_a_gain_of_rounding_size_is_near_optimal_unless_the_tolerance_is_zero():
    reward = [[0.3, 0.1 + 0.2]]
    assert cb.certify(two_arms(), reward, [0]).verdict == "near-optimal"
    strict = cb.certify(two_arms(), reward, [0], tolerance=0)
    assert (strict.verdict, strict.witness) == ("suboptimal", (0, 1))
    assert strict.regret_lower == pytest.approx(8e-17, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("discount", "constant"), [(1 - 1e-13, 0), (1 - 1e-15, 0), (0.9999, 1e10), (0.9, -1e14)]
)
def test_a_long_horizon_or_a_large_constant_hides_no_mistake(discount, constant, tmp_path):
    found = cb.certify(two_arms(discount), np.array([[1.0, 2.0]]) + constant, [0])
    found.save(tmp_path / "proof.json")
    assert found.verdict == cb.verify(tmp_path / "proof.json").verdict == "suboptimal"
    assert found.regret_lower == pytest.approx(float(1 / (1 - Fraction(repr(discount)))))


@pytest.mark.parametrize(("loss", "verdict"), [(0.9e-9, "near-optimal"), (1.1e-9, "suboptimal")])
@pytest.mark.parametrize("discount", [1 - 1e-6, 1])
def test_rounding_may_lose_a_billionth_of_the_spread_in_each_step(
    discount, loss, verdict, tmp_path
):
    # A million steps either way. Each pays 1, or `loss` more, and the spread is 1.
    ending = 1e-6 * (discount == 1)
    mdp = cb.MDP([[[1 - ending, ending]] * 2, [[0, 0]] * 2], discount, terminal=[1])
    found = cb.certify(mdp, [[1, 1 + loss], [0, 0]], [0, 0])
    found.save(tmp_path / "proof.json")
    assert found.verdict == cb.verify(tmp_path / "proof.json").verdict == verdict


@pytest.mark.parametrize("constant", [1e10, -1e13])
def test_a_planned_policy_certifies_whatever_constant_is_in_the_reward(constant):
    world = cb.worlds.machine_replacement()
    mdp, reward = world.mdp.replace(discount=0.9999), world.reward + constant
    planned = cb.plan(mdp, reward)
    cb.assert_optimal(mdp, reward, planned.policy)
    assert planned.values == pytest.approx(cb.evaluate(mdp, reward, planned.policy), rel=1e-11)


@pytest.mark.parametrize(("tolerance", "verdict"), [(0.2, "near-optimal"), (0.19999, "suboptimal")])
def test_a_tolerance_equal_to_the_regret_is_met(tolerance, verdict, tmp_path):
    found = cb.certify(two_arms(0.9), [[1, 1.02]], [0], tolerance)
    found.save(tmp_path / "proof.json")
    assert found.verdict == cb.verify(tmp_path / "proof.json").verdict == verdict


@pytest.mark.parametrize("penalty", [-1e12, -1e30, -1e90])
def test_a_huge_penalty_hides_no_small_mistake(penalty):
    moves = np.zeros((2, 3, 2))
    moves[0, :2, 0] = moves[0, 2, 1] = moves[1, 0, 1] = 1
    mdp, reward = cb.MDP(moves, 0.9), [[1, 1.000001, 0], [penalty, 0, 0]]
    assert cb.certify(mdp, reward, [1, 0]).verdict == "optimal"
    wrong = cb.certify(mdp, reward, [0, 0])
    assert wrong.verdict == "suboptimal"
    assert wrong.regret_lower == pytest.approx(1e-5, rel=1e-6)


@pytest.mark.parametrize("discount", [0.9, 0.999999999, 1])
def test_strict_gaps_need_no_exact_solve_and_the_radius_holds(discount):
    rng = np.random.default_rng(1)
    mdp = random_mdp(rng, 4, 2, discount, terminal=int(discount == 1))
    reward = -rng.random(mdp.shape)
    policy = cb.plan(mdp, reward).policy
    found = cb.certify(mdp, reward, policy, budget=0)
    assert found.verdict == "optimal" and found.radius > 0
    for _ in range(20):
        exact = Exact.of(mdp, reward)
        exact.reward += fractions(found.radius * rng.choice([-1, 1], mdp.shape)) * mdp.available
        assert exact.gains(exact.values(policy)).max() == 0


def mirrored_grids(size):
    """Two copies of a grid. The second action crosses over, and ties with the first."""
    moves = cb.worlds.gridworld(size).mdp.transitions[::4]
    both = [sp.kron(sides, moves).toarray() for sides in (np.eye(2), np.eye(2)[::-1])]
    reward = np.tile(np.random.default_rng(0).integers(100, size=size * size), 2)
    return cb.MDP(np.stack(both, axis=1), 0.7), reward, np.zeros(2 * size * size)


def test_ties_past_the_budget_are_never_guessed_and_the_budget_is_named():
    case = mirrored_grids(8)
    near = cb.certify(*case, budget=5)
    undecided = cb.certify(*case, tolerance=0, budget=5)
    assert (near.verdict, undecided.verdict) == ("near-optimal", "undecided")
    assert near.limit.kind == undecided.limit.kind == "budget"
    assert "up to 64." in str(near) and near.exact_value is None
    assert cb.certify(*case, budget=64).verdict == "optimal"


def test_a_refused_solve_is_not_tried_again(monkeypatch):
    tried = []
    solve = bracket.exact_values
    monkeypatch.setattr(bracket, "exact_values", lambda *args: tried.append(1) or solve(*args))
    assert cb.certify(*mirrored_grids(8), tolerance=0, budget=5).verdict == "undecided"
    assert len(tried) <= 2  # once for the policy, and once for its rival


def test_a_tie_is_solved_on_only_the_states_that_it_needs():
    grid = cb.worlds.gridworld(40).mdp
    corner = np.zeros((3, 4, 3))
    corner[0, 0, 1] = corner[0, 1, 2] = corner[1, 0, 1] = corner[2, 0, 2] = 1
    mdp = cb.MDP(sp.block_diag([grid.transitions, corner.reshape(12, 3)]), 0.7)
    reward = np.vstack([np.random.default_rng(0).random(grid.shape), np.full((3, 4), 0.1)])
    assert cb.certify(mdp, reward, cb.plan(mdp, reward).policy, budget=2).verdict == "optimal"


@pytest.mark.parametrize(
    ("size", "slip", "discount"), [(45, 0.3, 0.95), (45, 0, 0.5), (45, 0.3, 0.3)]
)
def test_a_planned_policy_certifies_where_values_span_many_orders(size, slip, discount, tmp_path):
    mdp = cb.worlds.gridworld(size, discount, slip).mdp
    reward = np.eye(size * size)[7]
    found = cb.assert_optimal(mdp, reward, cb.plan(mdp, reward).policy)
    found.save(tmp_path / "proof.json")
    assert cb.verify(tmp_path / "proof.json").verdict == found.verdict


def test_a_loop_whose_rewards_cancel_is_bounded_at_discount_1():
    moves = np.zeros((3, 2, 3))
    moves[0, 0, 1] = moves[1, 0, 0] = moves[:2, 1, 2] = 1
    mdp = cb.MDP(moves, 1, terminal=[2], endless="forbidden")
    found = cb.certify(mdp, [[0.3, 0], [-0.3, 0.1], [0, 0]], [1, 1, 0])
    assert found.verdict == "suboptimal"
    assert (found.regret_lower, found.regret_upper) == pytest.approx((0.4, 0.4))


def test_a_policy_that_never_ends_is_suboptimal_unless_it_never_gets_there():
    moves = np.zeros((3, 2, 3))
    moves[:2, 0, 2] = moves[0, 1, 1] = moves[1, 1, 1] = 1
    mdp = cb.MDP(moves, 1, [1, 0, 0], [2], ["door", "maze", "out"])
    found = cb.certify(mdp, [-1, -1, 0], [0, 1, 0])
    assert (found.verdict, found.regret_lower, found.witness) == ("suboptimal", np.inf, (1, 0))
    assert cb.certify(mdp, [-1, -1, 0], [0, 1, 0], from_initial=True).verdict == "optimal"


def test_assert_optimal_fails_with_the_witness():
    with pytest.raises(AssertionError, match=r'"here", "switch" gains 1 over .*"stay"'):
        cb.assert_optimal(two_arms(), [[1, 2]], [0])


def test_verify_refuses_a_proof_about_another_problem(tmp_path):
    cb.certify(two_arms(), [[2, 1]], [0]).save(tmp_path / "proof.json")
    swapped = two_arms().replace(actions=["switch", "stay"])
    assert cb.verify(tmp_path / "proof.json", cb.Problem(swapped, reward=[[1, 2]])).matches
    for other in (
        cb.Problem(two_arms(0.6)),
        cb.Problem(two_arms(), reward=[[3, 1]]),
        cb.Problem(two_arms(), policy=[1]),
    ):
        with pytest.raises(cb.InvalidCertificateError, match="another problem"):
            cb.verify(tmp_path / "proof.json", other)


def test_a_mixed_policys_witness_gains_over_the_mix_and_not_over_itself():
    found = cb.certify(two_arms(), [[1, 0]], [[0.6, 0.4]])
    assert '"stay" gains 0.4 over the policy\'s mix of "stay" (60%) and "switch" (40%)' in str(
        found
    )
    (mistake,) = found.summary()["mistakes"]
    assert (mistake["better"], mistake["action"]) == ("stay", "switch")
    assert mistake["policy"] == {"stay": 0.6, "switch": 0.4}
    five = cb.certify(cb.MDP(np.ones((1, 5, 1)), 0), [[5, 4, 3, 0, 1]], np.full((1, 5), 0.2))
    assert str(five).endswith('"2" (20%) and 2 more.') and five.mistakes[0][1:] == (3, 0, 2.4)


def test_a_printed_bound_is_rounded_so_that_it_stays_true():
    # At discount 0 the radius is half the gap between the arms, and the regret is that gap.
    assert "more than 0.123." in str(cb.certify(two_arms(0), [[0.2479, 0]], [0]))
    assert "at most 0.124 " in str(cb.certify(two_arms(0), [[0.1231, 0]], [1], tolerance=1))


@pytest.mark.parametrize("small_model", [switches.SMALL_MODEL, 0])
@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize("verdict", ["optimal", "near-optimal", "suboptimal"])
def test_a_pickled_certificate_saves_the_same_valid_proof(
    verdict, discount, small_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(switches, "SMALL_MODEL", small_model)
    rng = np.random.default_rng(0)
    mdp = random_mdp(rng, 8, 3, discount, 1).replace(endless="forbidden")
    reward = -rng.random(mdp.shape)
    policy = cb.plan(mdp, reward).policy if verdict == "optimal" else mdp.uniform_policy
    certificate = cb.certify(mdp, reward, policy, 1e6 if verdict == "near-optimal" else None)
    returned = pickle.loads(pickle.dumps(certificate))
    assert repr(returned) == repr(certificate)
    returned.save(tmp_path / "returned.json")
    certificate.save(tmp_path / "original.json")
    assert (tmp_path / "returned.json").read_text() == (tmp_path / "original.json").read_text()
    assert cb.verify(tmp_path / "returned.json").verdict == verdict
