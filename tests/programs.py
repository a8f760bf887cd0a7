"""The convex methods' programs written directly, in dense cvxpy, from their formulas."""

import warnings
from contextlib import suppress

import cvxpy as cp
import numpy as np
from oracles import dense, feature_array
from scipy.optimize import linprog


def slack_of(problem, weights):
    """V, the (S, A) slack, and V = 0 at terminal states."""
    mdp, values = problem.mdp, cp.Variable(problem.mdp.n_states)
    moves = np.eye(mdp.n_states)[:, None] - mdp.discount * dense(mdp)
    moves = (moves * mdp.available[..., None]).reshape(mdp.available.size, -1)
    slack = moves @ values - problem.features.matrix.toarray() @ weights
    return values, cp.reshape(slack, mdp.shape, "C"), [values[s] == 0 for s in mdp.terminal]


def chain_solve(mdp, policy, right, transpose=False):
    system = np.eye(mdp.n_states) - mdp.discount * np.einsum("sa,sat->st", policy, dense(mdp))
    return np.linalg.solve(system.T if transpose else system, right)


def twins(problem):
    """(S, A, A): which actions of a state have the same transitions and features."""
    rows = np.concatenate([dense(problem.mdp), feature_array(problem)], axis=2)
    return np.isclose(rows[:, :, None], rows[:, None], rtol=1e-13, atol=1e-14).all(axis=3)


def on_a_free_loop(problem):
    """(S, A): the pairs used by some endless flow on which every feature sums to zero."""
    mdp, free = problem.mdp, np.zeros(problem.mdp.shape, bool)
    if mdp.discount < 1:
        return free
    leaving = np.eye(mdp.n_states)[:, None] - dense(mdp)
    sums = feature_array(problem) / problem.features.sizes
    balance = np.concatenate([leaving, sums], axis=2)[mdp.available].T
    # The flow is a part within [0, 1], whose sum is maximised, and a rest of any size.
    count = balance.shape[1]
    best = linprog(
        np.repeat([-1, 0], count),
        A_eq=np.hstack([balance, balance]),
        b_eq=np.zeros(len(balance)),
        bounds=[(0, 1)] * count + [(0, None)] * count,
    )
    free[mdp.available] = best.x[:count] > 0.5
    return free


def decision_gap(problem, weights, pinned):
    mdp, counts, features = problem.mdp, problem.counts, feature_array(problem)
    _, slack, constraints = slack_of(problem, weights)
    uniform, open_ = mdp.uniform_policy, mdp.available
    random_values = chain_solve(mdp, uniform, np.einsum("sa,sak->sk", uniform, features))
    advantages = features + mdp.discount * dense(mdp) @ random_values - random_values[:, None]
    lead = np.tensordot(counts, advantages, 2) @ weights
    chance = counts.sum(axis=1, keepdims=True) * uniform
    together = np.einsum("sab,sb->sa", twins(problem), counts)
    most = together.max(axis=1, keepdims=True)
    free = on_a_free_loop(problem)
    loss = (most - together) / np.maximum(most, 1e-300) * ~free
    if pinned:
        n_actions = open_.sum(axis=1, keepdims=True) + 0 * open_
        choices = (chance > 0) & (n_actions > 1)
        cap = 2 * n_actions[choices] / (n_actions[choices] - 1)
        whole, reachable = chance[choices].sum(), (chance * ~free)[choices] @ cap
        needed = whole if reachable > whole + 1e-9 else reachable / 2
        pin = chance[choices] @ cp.minimum(slack[choices], cap) >= needed
        constraints += [slack[open_] >= loss[open_] / 10, pin, lead >= counts.sum() / 2]
        return -counts[open_] @ slack[open_], constraints
    excess = slack[open_] - loss[open_]
    constraints += [excess >= 0, lead >= np.vdot(chance - counts, loss)]
    return -counts[open_] @ excess, constraints


def frequency_visits(problem):
    """Of the demonstrated frequencies, with one more decision wherever they would never end."""
    mdp, uniform = problem.mdp, problem.mdp.uniform_policy
    counts = np.where(problem.counts.any(axis=1, keepdims=True), problem.counts, uniform)
    ends = mdp.ends | (mdp.discount < 1)
    for _ in range(mdp.n_states):
        ends = ends | ((counts * (dense(mdp) @ ends)).sum(axis=1) > 0)
    counts = counts + ~ends[:, None] * uniform
    policy = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-300)
    return chain_solve(mdp, policy, problem.start, transpose=True)[:, None] * policy


def value_gap(problem, weights, power=1, margin=0, completed=False):
    mdp, demos, features = problem.mdp, problem.demos, feature_array(problem)
    values, slack, constraints = slack_of(problem, weights)
    if completed or demos is None:
        expert = np.tensordot(frequency_visits(problem), features, 2)
    else:
        shares = mdp.discount**demos.step * demos.copies / demos.weights.sum()
        expert = shares @ features[demos.state, demos.action]
    gap = expert @ weights - problem.start @ values
    constraints.append(slack[mdp.available] >= margin * (problem.counts == 0)[mdp.available])
    return gap if power == 1 else -cp.square(cp.neg(gap)), constraints


def policy_margin(problem, weights, penalty):
    mdp, taken = problem.mdp, problem.policy > 0
    _, slack, constraints = slack_of(problem, weights)
    rivals = mdp.available & (np.einsum("sab,sb->sa", twins(problem), problem.policy) == 0)
    lead = sum(cp.min(slack[s][rivals[s]]) for s in np.flatnonzero(rivals.any(axis=1)))
    given = problem.features.given.toarray()
    in_use = mdp.available.any(axis=1) | dense(mdp)[mdp.available].any(axis=0)
    reward = given[in_use if problem.features.per_state else mdp.available.ravel()] @ weights
    region = [slack[taken] == 0, slack[mdp.available] >= 0, cp.abs(reward) <= 1]
    return lead - penalty * cp.norm1(reward), constraints + region


def maximum(goal, constraints):
    """The optimum that each solver claims: infinite if it says infeasible or unbounded."""
    options = {
        "CLARABEL": {"tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10},
    }
    options |= {"HIGHS": {}} if goal.is_pwl() else {"SCS": {"eps_abs": 1e-9, "eps_rel": 1e-9}}
    for solver in options:
        with warnings.catch_warnings(action="ignore"), suppress(cp.SolverError, ValueError):
            yield cp.Problem(cp.Maximize(goal), constraints).solve(solver, **options[solver])
