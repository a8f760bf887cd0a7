"""Changes to a problem that must change no answer of a reward set."""

import os
from dataclasses import dataclass, replace

import numpy as np
import pytest

import cvxbirl as cb

SEEDS = range(int(os.environ.get("CVXBIRL_CASES", 1)))
STATES = 6  # the last is terminal
UNDER_THE_PRIOR = 9  # of the answers; the relative ranges follow
LOW, HIGH = np.array([-1, -3, -3]), np.array([-1, -0.1, 3])


@dataclass(frozen=True)
class Case:
    moves: np.ndarray
    features: np.ndarray
    discount: float
    policy: np.ndarray
    other: np.ndarray
    walks: list
    counts: list | None = None
    end: int = STATES - 1
    units: np.ndarray | float = 1.0

    def problem(self, with_walks):
        initial = (np.arange(STATES) != self.end) / (STATES - 1)
        mdp = cb.MDP(self.moves, self.discount, initial, terminal=[self.end])
        demos = cb.Demonstrations(self.walks, weights=self.counts) if with_walks else None
        return cb.Problem(mdp, demos, self.features * self.units, policy=self.policy)


def case_of(seed, kind):
    """Every move goes to a later state, so that episodes end within five steps."""
    rng = np.random.default_rng(seed)
    moves = np.triu(rng.random((3, STATES, STATES)), 1).transpose(1, 0, 2)
    moves[:-1] /= moves[:-1].sum(axis=2, keepdims=True)
    features, discount = rng.uniform(0.1, 1, (STATES, 3, 3)), [1, 0.9][seed % 2]
    mdp = cb.MDP(moves, discount, terminal=[STATES - 1])
    policy = cb.plan(mdp, features @ [-1, -0.6, 0.4]).policy.clip(0)
    seen = range(3 if kind == "partly seen" else STATES - 1)
    walks = [[(state, policy[state])] for state in seen] * 5 + [[(1, (policy[1] + 1) % 3)]]
    return Case(moves, features, discount, policy, (policy + 1) % 3, walks)


def answers(case, kind, build=lambda problem: problem):
    problem = build(case.problem(with_walks=kind.endswith("seen")))
    other = build(replace(case, policy=case.other).problem(with_walks=False)).policy
    prior = cb.priors.Box(LOW / case.units, HIGH / case.units)
    if kind == "optimal":
        rewards = cb.RewardSet(problem.mdp, problem.policy, problem.features, prior)
        # They know no prior, so a costly action rightly tells them the sign of its weight.
        relative = rewards.relative_ranges().T * case.units
        figures = [rewards.widest_margin()[1], len(rewards.conflict()), *relative.ravel()]
    else:
        rewards = cb.RewardSet.near(problem, 0.3, prior)
        figures = [rewards.least_slack, rewards.worst_regret(rewards.safest_policy())]
    return [*(rewards.ranges().T * case.units).ravel(), rewards.worst_regret(other), *figures]


def renumbered(case):
    states, actions = np.array([3, 5, 0, 2, 4, 1]), np.array([2, 0, 1])  # the old one of each new
    new_state, new_action = np.argsort(states), np.argsort(actions)
    return replace(
        case,
        moves=case.moves[np.ix_(states, actions, states)],
        features=case.features[np.ix_(states, actions)],
        policy=new_action[case.policy[states]],
        other=new_action[case.other[states]],
        walks=[[(new_state[s], new_action[a]) for s, a in walk] for walk in case.walks],
        end=new_state[case.end],
    )


def counted(case):
    walks, counts = np.unique(case.walks, axis=0, return_counts=True)
    return replace(case, walks=list(walks), counts=list(counts))


def with_costly_action(case, cost):
    wider = ((0, 0), (0, 1), (0, 0))
    moves, features = np.pad(case.moves, wider), np.pad(case.features, wider)
    moves[2, 3] = moves[2, 0]
    features[2, 3, 1] = cost
    return replace(case, moves=moves, features=features)


CHANGES = {
    "renumbering": renumbered,
    "counts for copies": counted,
    "other units": lambda case: replace(case, units=np.array([1e-6, 1, 1e7])),
}


@pytest.mark.parametrize("kind", ["optimal", "seen", "partly seen"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_answer_depends_on_how_the_problem_is_written(seed, kind, tmp_path):
    def through_a_folder(problem):
        cb.save(problem, tmp_path)
        return cb.load(tmp_path)

    case = case_of(seed, kind)
    plain = answers(case, kind)
    expected = pytest.approx(plain, rel=1e-6, abs=1e-6)
    for name, change in CHANGES.items():
        assert answers(change(case), kind) == expected, name
    for cost in (9999, 1e6):
        costly = answers(with_costly_action(case, cost), kind)
        assert costly[:UNDER_THE_PRIOR] == pytest.approx(plain[:UNDER_THE_PRIOR], 1e-6, 1e-6)
    assert answers(case, kind, through_a_folder) == expected
    assert answers(case, kind, lambda problem: cb.stack({"only": problem})) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_history_or_a_loose_horizon_changes_nothing_near_a_policy(seed):
    case = case_of(seed, "policy")
    expected = pytest.approx(answers(case, "policy"), rel=1e-6, abs=1e-6)
    assert answers(case, "policy", lambda problem: problem.with_history(1)) == expected
    assert answers(case, "policy", lambda problem: problem.with_horizon(STATES)) == expected


@pytest.mark.parametrize("cost", [9999, 1e6])
def test_a_costly_action_does_not_set_the_unit_of_relative_ranges(cost):
    lengths = np.array([1, 2, 4, cost])[None, :, None]
    rewards = cb.RewardSet(cb.MDP(np.ones((1, 4, 1)), 0.5), [0], lengths)
    # The ordinary rivals are longer by 1 and by 3, and lose 1 on average.
    assert rewards.relative_ranges()[0] == pytest.approx([-0.5, -0.5])
