"""Every convex method, prior and route on generated problems, against programs written directly.

Set CVXBIRL_FITS for a longer run.
"""

import os
from dataclasses import replace
from functools import partial
from itertools import product

import cvxpy as cp
import generator
import numpy as np
import programs
import pytest
from generator import PriorCase, case
from oracles import feature_array

import cvxbirl as cb
from cvxbirl import switches

L = cb.likelihoods
METHODS = {
    "pin": (L.DecisionGap("pin"), partial(programs.decision_gap, pinned=True)),
    "margin": (L.DecisionGap("margin"), partial(programs.decision_gap, pinned=False)),
    "value": (L.ValueGap(), programs.value_gap),
    "mmp": (L.ValueGap(margin=0.5), partial(programs.value_gap, margin=0.5)),
    "squared": (L.ValueGap(2, 0.5), partial(programs.value_gap, power=2, margin=0.5)),
    "game": (L.WorstFeatureGap(), partial(programs.value_gap, completed=True)),
    "lp": (L.PolicyMargin(0.1), partial(programs.policy_margin, penalty=0.1)),
}
BOUNDED = ("box", "simplex", "signed", "ball")
HARD_SEEDS = {
    4707: "the penalty sees weights that no pair's reward does",
    3262: "a terminal state that nothing enters has no reward",
    2545: "a large reward, squared, beside a prior",
    1401: "a large feature beside a Gaussian, at discount 1",
    1421: "the same, with goals",
    4289: "slopes so steep that a solver's rounding matters",
    2214: "a centred norm where the features span a constant",
    2508: "the same, with a likelihood that rises with the constant",
    2770: "the same, as a large problem",
    6224: "a tiny feature whose weight a Gaussian holds",
    6518: "SCS needs a tight tolerance to be a fair judge",
}
BEYOND_SOLVERS = 3431  # both solve its direct program wrongly, so it has a test of its own
SEEDS = sorted({*range(int(os.environ.get("CVXBIRL_FITS", 150))), *HARD_SEEDS})


def priors(made):
    """The generator's, and the named methods' own."""
    mdp = made.problem.mdp
    rewards = feature_array(made.problem)[mdp.available]
    scaled = rewards / made.problem.features.sizes
    has_constant = np.allclose(scaled @ np.linalg.lstsq(scaled, np.ones(len(scaled)))[0], 1)
    rewards = rewards if mdp.ends.any() or has_constant else rewards - rewards.mean(axis=0)
    centred = cb.priors.RewardNorm(centred=True)
    own = PriorCase(centred, lambda w: -cp.sum_squares(rewards @ w) / len(rewards))
    return generator.priors(made) | {"centred": own}


def draw(seed):
    """A case, the names of a method and a prior, and whether to treat the problem as large."""
    rng, made = np.random.default_rng([seed, 1]), case(seed)
    method = str(rng.choice(list(METHODS)))
    if method == "lp":
        problem = made.problem
        policy = cb.plan(problem.mdp, problem.reward).policy
        made = replace(made, problem=problem.replace(demos=None, policy=policy))
    prior = str(rng.choice(BOUNDED if method == "game" else list(priors(made))))
    return made, method, prior, rng.random() < 0.4


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed != BEYOND_SOLVERS])
def test_a_fit_is_the_optimum_of_its_program_or_there_is_none(seed, monkeypatch):
    made, method, prior, large = draw(seed)
    (likelihood, program), prior, problem = METHODS[method], priors(made)[prior], made.problem
    if large:
        monkeypatch.setattr(switches, "SMALL_PROGRAM", 0)
    weights = cp.Variable(len(problem.features))
    try:
        fit = cb.fit(problem, likelihood * prior.prior)
    except cb.InputError as error:
        if "no better than random" in str(error):
            assert_no_better_than_random(problem.stacked)
            return
        goal, constraints = program(problem.stacked, weights)
        optima = programs.maximum(
            goal + prior.log_density(weights), constraints + prior.constraints(weights)
        )
        assert (np.inf if "posterior is unbounded" in str(error) else -np.inf) in optima, error
        return
    goal, constraints = program(problem.stacked, weights)
    optima = programs.maximum(
        goal + prior.log_density(weights), constraints + prior.constraints(weights)
    )
    value = -fit.objective if method == "game" else fit.objective
    size = max(abs(value), np.abs(fit.reward).max(), 1)
    optima, tolerance = list(optima), fit.gap + 2e-6 * size
    if not any(abs(optimum - value) <= tolerance for optimum in optima):
        # The direct solvers may stop short. Then the fit must beat them, with a value that is real.
        fixed = cp.Constant(fit.weights)
        density = (cp.Constant(0) + prior.log_density(fixed)).value
        reached = np.array(list(programs.maximum(*program(problem.stacked, fixed)))) + density
        assert value > max(optima) and np.abs(reached - value).min() <= tolerance
    assert fit.gap <= 1e-5 * max(size, problem.features.sizes.max())
    if method == "game":
        assert_secures_its_value(problem.stacked, fit, prior.constraints)


def test_a_fit_near_discount_1_is_the_optimum_over_all_policies():
    problem = case(BEYOND_SOLVERS).problem
    mdp, demos, features = problem.mdp, problem.demos, feature_array(problem)
    shares = mdp.discount**demos.step * demos.copies / demos.weights.sum()
    expert, loss = shares @ features[demos.state, demos.action], 0.5 * (problem.counts == 0)
    choices = product(*map(np.flatnonzero, mdp.available))
    policies = np.eye(mdp.n_actions)[np.array(list(choices))]
    visits = np.array(
        [programs.chain_solve(mdp, p, problem.start, True)[:, None] * p for p in policies]
    )
    weights = cp.Variable(len(expert))
    gaps = (expert - np.tensordot(visits, features, 2)) @ weights - np.tensordot(visits, loss, 2)
    best = cp.Problem(cp.Maximize(cp.min(gaps)), [cp.norm1(weights) <= 1]).solve("HIGHS")
    fit = cb.fit(problem, L.ValueGap(2, 0.5) * cb.priors.Simplex(True))
    assert fit.objective == pytest.approx(-(best**2), rel=1e-6)


def test_a_game_of_value_zero_says_that_its_policy_is_the_answer():
    world = cb.worlds.gridworld(4)
    fit = cb.fit(world.replace(policy=cb.plan(world.mdp, world.reward).policy), "mwal")
    notes = " ".join(fit.notes)
    assert fit.objective == pytest.approx(0, abs=1e-6) and fit.degenerate
    assert "The answer is the policy" in notes and "Try other features" not in notes


def assert_no_better_than_random(problem):
    """Then the lead is zero for all weights."""
    weights = cp.Variable(len(problem.features))
    lead = programs.decision_gap(problem, weights, pinned=False)[1][-1]
    weights.value = np.random.default_rng(0).random(weights.size) / problem.features.sizes
    assert abs(lead.args[1].value) < 1e-7


def assert_secures_its_value(problem, fit, support):
    """Against all the weights; or if some state is out of reach, those with finite values."""
    mdp, weights = problem.mdp, cp.Variable(len(fit.weights))
    if fit.policy.shape != mdp.shape:
        return
    visits = programs.chain_solve(mdp, fit.policy, problem.start, True)[:, None] * fit.policy
    lead = np.tensordot(visits - programs.frequency_visits(problem), feature_array(problem), 2)
    constraints = support(weights)
    if not cb.occupancy(mdp, mdp.uniform_policy, problem.start)[mdp.available].min() > 1e-12:
        constraints += programs.value_gap(problem, weights)[1]
    worst = -next(programs.maximum(-lead @ weights, constraints))
    size = problem.features.sizes.max() * max(1, 1e-2 * visits.sum())
    assert worst >= fit.objective - 1e-5 * size
