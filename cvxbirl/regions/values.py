"""Values and occupancies in cvxpy, for programs of your own.

A policy's discounted visits x, (S, A), from first states α, meet the flow equations

    Σ_a x(s,a) = α(s) + γ Σ_{s',a} T(s',a,s) x(s',a)    in each state that is not terminal,

and any x >= 0 that meets them belongs to a policy. Its value is x·R, and α·V* is the greatest
such. So a program can choose the reward, with the policy given, or the policy, with the reward
given. At discount 1 only policies that end count.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.checks import floats, unusable
from cvxbirl.model.goals import arrivals
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import never_ending
from cvxbirl.numerics.arrays import Array, first, shares
from cvxbirl.optimise.lazy import cp
from cvxbirl.regions.finite_values import entering_loops
from cvxbirl.regions.optimality import bellman_slack, model_for, on_pairs, slack_matrix
from cvxbirl.regions.visits import or_else, visits_of

STRAY_FLOW = 1e-3  # of the largest: the loosest solvers miss a bound of 0 by less than this


def optimal_value(
    mdp: MDP,
    reward: cp.Expression | ArrayLike,
    start: cp.Expression | ArrayLike | None = None,
    *,
    goal: int | None = None,
) -> cp.Expression:
    """Theorem 2: α·V*, a convex expression, which cvxpy will minimise or bound but not maximise.

    Its `.value` is the planner's. At discount 1 it is infinite if a loop gains for ever, so a
    program that holds it rules such rewards out.

    Args:
        reward: an affine (S, A) or (S,) expression, such as `problem.features.reward(weights)`.
        start: α, the (S,) probabilities of the first state, or a `cp.Parameter` of them. By
            default the model's `initial`, or else uniform.
        goal: a terminal state that must be reached. Actions that risk ending elsewhere are closed.
    """
    from cvxbirl.regions.value_atom import OptimalValue

    own = model_for("optimal_value", mdp, goal)
    first_states = _start(mdp, own, goal, start)
    if not isinstance(first_states, cp.Expression):
        first_states = cp.Constant(first_states)
    if first_states.variables():
        raise InputError(
            "optimal_value: start cannot hold a variable, since α·V* is not convex in both. Give "
            "probabilities or a cp.Parameter."
        )
    values, slack = bellman_slack(own, reward)
    bound = first_states @ values + cp.transforms.indicator([slack >= 0])
    return OptimalValue(bound, on_pairs(own, reward), first_states, own)


def policy_value(
    mdp: MDP,
    policy: ArrayLike,
    reward: cp.Expression | ArrayLike,
    start: ArrayLike | None = None,
    *,
    goal: int | None = None,
) -> cp.Expression:
    """α·V^π, an affine expression. `optimal_value` less this is the policy's regret.

    Args:
        policy: (S,) actions or (S, A) probabilities. At discount 1 it must end from `start`.
        reward: as for `optimal_value`.
        start: likewise, but only as numbers.
        goal: likewise.
    """
    own = model_for("policy_value", mdp, goal)
    first_states = _start(mdp, own, goal, start)
    if isinstance(first_states, cp.Expression):
        raise InputError(
            "policy_value: start must be numbers, since the policy's visits are worked out from "
            "it. To vary it, make those visits a cp.Parameter, and set it from `occupancy`."
        )
    return visits_of(own, policy, first_states).ravel() @ on_pairs(own, reward)


def occupancy_region(
    mdp: MDP,
    flows: cp.Expression,
    start: cp.Expression | ArrayLike | None = None,
    *,
    goal: int | None = None,
) -> list[cp.Constraint]:
    """Constraints under which the flows are some policy's discounted visits.

    At discount 1 they also allow a loop that nothing enters. That is the limit of policies which
    enter it ever more rarely and stay ever longer, and `policy_of` gives one of those.

    Args:
        flows: an affine (S, A) expression, such as `cp.Variable(mdp.shape)`.
        start: as for `optimal_value`, or any affine (S,) expression.
        goal: as for `optimal_value`.
    """
    own = model_for("occupancy_region", mdp, goal)
    if not isinstance(flows, cp.Expression) or flows.shape != mdp.shape or not flows.is_affine():
        raise InputError(
            f"flows must be an affine cvxpy expression of shape (S, A) = {mdp.shape}, such as "
            "cp.Variable(mdp.shape)."
        )
    first_states = _start(mdp, own, goal, start)
    is_open = own.available
    if own.discount == 1 and not isinstance(first_states, cp.Expression):
        is_open = is_open & graph.reached(own.transitions, is_open, first_states > 0)[:, None]
    flat = cp.vec(flows, order="C")
    constraints = [slack_matrix(own).T @ flat == first_states[~own.ends]]
    if is_open.any():
        constraints.append(flat[is_open.ravel()] >= 0)
    if not is_open.all():
        constraints.append(flat[~is_open.ravel()] == 0)
    return constraints


def policy_of(mdp: MDP, flows: cp.Expression | ArrayLike, *, goal: int | None = None) -> Array:
    """The (S, A) policy with these visits. It is uniform in states that have none.

    Args:
        flows: (S, A), a solved variable or an array.
        goal: as for `occupancy_region`. A state that cannot reach it gets no action.
    """
    own = model_for("policy_of", mdp, goal)
    visits = _checked_flows(own, flows)
    if own.discount < 1:
        return or_else(visits, own.uniform_policy)
    start = np.zeros(own.n_states)
    start[~own.ends] = (visits.ravel() @ slack_matrix(own)).clip(0)
    if start.any():
        visits = entering_loops(own, start, visits)
    policy = or_else(visits, own.uniform_policy)
    # A loop that is still closed holds only a solver's error, or cannot be entered at all.
    return shares(policy + never_ending(own, policy)[:, None] * own.uniform_policy)


def _start(
    mdp: MDP, own: MDP, goal: int | None, start: cp.Expression | ArrayLike | None
) -> Array | cp.Expression:
    """The user's (S,) start, checked against the model `own` in which the goal must be reached."""
    if isinstance(start, cp.Expression):
        if start.shape != (mdp.n_states,) or not start.is_affine():
            raise InputError(f"start must be affine, and of shape (S,) = ({mdp.n_states},).")
        return start
    chances = own.start
    if start is not None:
        try:
            chances = mdp.replace(initial=floats(start, "start")).start
        except InputError as error:
            raise InputError(f"start takes the place of the model's initial. {error}") from None
    if goal is not None:
        stranded = (chances > 0) & own.ends & ~arrivals(mdp, goal)
        if stranded.any():
            raise InputError(
                f'start: state "{mdp.states[first(stranded)]}" is not sure to reach the goal '
                f'"{mdp.states[goal]}". Give a start that leaves it out.'
            )
    return chances


def _checked_flows(mdp: MDP, flows: cp.Expression | ArrayLike) -> Array:
    """(S, A) visits, without the traces by which a solver misses their bounds."""
    numbers = flows.value if isinstance(flows, cp.Expression) else flows
    if numbers is None:
        raise InputError(
            "flows has no value. Solve the program first, and check that its status is optimal."
        )
    given = floats(numbers, "flows")
    if given.shape != mdp.shape:
        raise InputError(f"flows has shape {given.shape}, but must be (S, A) = {mdp.shape}.")
    visits = given.clip(0) * mdp.available
    wrong = unusable(given)
    if not wrong.any():
        wrong = np.abs(given - visits) > STRAY_FLOW * visits.max()
    if wrong.any():
        raise InputError(
            f"flows: {mdp.name(first(wrong))} has {given.flat[first(wrong)]:.6g}. A flow must be "
            "zero or more, and zero on a closed action. Constrain them with occupancy_region."
        )
    return visits
