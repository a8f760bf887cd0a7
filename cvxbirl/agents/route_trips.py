"""Behaviour, scores, flows and simulated trips on a network, from blocks of goals.

These are the methods of `Agent` for the soft agent of goal_blocks.py. Each gives the same answer
as the general one, which plans for one goal at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.demand import DRAWN, Assignment, check_routes, drawn_starts, no_steps
from cvxbirl.agents.discounted_routes import DiscountedRoutes
from cvxbirl.agents.goal_blocks import GoalBlock, Routes
from cvxbirl.agents.links import GOALS_AT_A_TIME, Batch, Links
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.model.demonstrations import Demonstrations, from_log
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.workers import Cores
from cvxbirl.planning.sampling import MAX_DECISIONS, check_sample_size
from cvxbirl.planning.soft import softmax
from cvxbirl.planning.table_systems import TableSystems

T = TypeVar("T")
# A goal, the trips bound for it, each link's probability, and the mask of the nodes with a route.
LinkPolicy = tuple[int, Array, Array, Array]

TABLES = 6  # the most tables of states by goals that the work on one batch holds at once


def has_blocks(mdp: MDP, goals: Array) -> bool:
    """Whether the soft agent is solved for these goals in blocks, and not by a plan for each."""
    return RouteChoice.suits(mdp) or DiscountedRoutes.suits(mdp, goals)


def routes_at(links: Links, reward: Array, is_open: Array) -> Routes:
    """The agent at an (S, A) reward. `is_open` is `links.open_for` the goals to be asked about."""
    if links.mdp.discount < 1:
        return DiscountedRoutes(links, reward)
    return RouteChoice(links, reward, is_open)


def cores_for(links: Links) -> Cores:
    """Threads for the batches of this network, no more than memory allows."""
    if links.mdp.discount < 1:
        systems = TableSystems.of(links.mdp)
        return Cores(systems.width * systems.bytes_a_column)
    return Cores(TABLES * GOALS_AT_A_TIME * links.mdp.n_states * np.dtype(float).itemsize)


def behaviours(routes: Routes, goals: Array) -> Iterator[Behaviour]:
    """As `Agent.bound_for`."""
    links = routes.links
    for batch in Batch.of(goals).split(GOALS_AT_A_TIME):
        for block in routes.blocks(batch):
            for column in range(len(block.batch.goals)):
                values = block.values(links.node, column)
                acts = (values > -np.inf) & ~links.mdp.ends
                later = links.mdp.discount * block.values(links.target, column)
                q = links.on_pairs(routes.reward + later, -np.inf)
                q[~acts] = 0
                yield Behaviour(np.where(acts, values, 0), q, softmax(q)[0] * acts[:, None])


def log_probabilities(routes: Routes, demos: Demonstrations) -> Array:
    """As `Agent.log_probabilities`."""
    taken = routes.links.of_pairs(demos.pairs(routes.links.mdp))
    logs = np.empty(len(taken))

    def score(block: GoalBlock) -> tuple[Array, Array]:
        rows = block.batch.rows
        return rows, block.log_probabilities(taken[rows], block.batch.columns)

    for rows, own in _on_all_cores(score, routes, demos.state, demos.goals[demos.trajectory]):
        logs[rows] = own
    return logs


def assign(routes: Routes, starts: Array, goals: Array, counts: Array) -> Assignment:
    """As `Agent.assign`."""
    links = routes.links
    values = np.empty(len(starts))

    def flows(block: GoalBlock) -> Array:
        rows = block.batch.rows
        columns = block.batch.columns
        nodes = links.node[starts[rows]]
        values[rows] = block.values(nodes, columns)
        check_routes(links.mdp, starts[rows], goals[rows], values[rows] > -np.inf)
        return block.flows(nodes, columns, counts[rows])

    total = sum(_on_all_cores(flows, routes, starts, goals), np.zeros(len(links)))
    return Assignment(values, links.on_pairs(total))


def soft_policies(routes: Routes, goals: Array) -> Iterator[LinkPolicy]:
    """The soft policy for each distinct goal.

    They come in rising order, so that a seed gives the same trips as on a small model. Goals that
    need potentials come by nearness instead.
    """
    batches = routes.links.goal_by_goal(goals, by_nearness=False)
    if routes.needs_near_goals(batches[0]):
        batches = routes.links.goal_by_goal(goals, by_nearness=True)
    for batch in batches:
        for block in routes.blocks(batch):
            for column, own in enumerate(block.batch.split(1)):
                yield own.goals[0][0], own.rows, block.policy(column), block.has_route[:, column]


def simulate(
    links: Links,
    policies: Iterable[LinkPolicy],
    starts: Array,
    goals: Array,
    horizon: int,
    generator: np.random.Generator,
    noise: float,
) -> Demonstrations:
    """As `Agent.simulate`, on a large network."""
    from cvxbirl.agents.link_kernels import walk

    mdp = links.mdp
    logs = []
    decisions = 0
    for goal, trips, chances, has_route in policies:
        origins = starts[trips]
        drawn = origins == DRAWN
        if drawn.any():
            acts = (has_route & links.has_exit).take(links.node)
            origins[drawn] = drawn_starts(mdp, goal, acts, drawn.sum(), generator)
        check_routes(mdp, origins, goals[trips], has_route[links.node[origins]])
        arrived = mdp.ends[origins]
        if noise:
            is_open = has_route[links.target]
            exits = np.bincount(links.source, is_open).clip(1)
            chances = (1 - noise) * chances + noise * is_open / exits[links.source]
        policy = (links.firsts, links.target, chances)
        nodes = links.node[origins[~arrived]]
        log = walk(policy, nodes, horizon, MAX_DECISIONS - decisions, generator)
        log[:, 0] = trips[~arrived][log[:, 0]]
        logs.append(log)
        decisions += len(log)
        check_sample_size(mdp, decisions, 1)
    return _demonstrations(links, np.vstack(logs), goals)


def _demonstrations(links: Links, log: Array, goals: Array) -> Demonstrations:
    """The trajectories in a log with rows of (trip, step, link)."""
    if not len(log):
        raise no_steps()
    trip, step, taken = log[np.argsort(log[:, 0], kind="stable")].T
    state, action = np.divmod(links.pairs[taken], links.mdp.n_actions)
    names = map(str, range(len(goals)))
    after = np.argsort(links.node)[links.target[taken]]
    return from_log(trip, step, state, action, goals, names, next_state=after)


def _on_all_cores(
    work: Callable[[GoalBlock], T], routes: Routes, states: Array, goals: Array
) -> Iterator[T]:
    """The work's result for each block, of rows that each have a state and a goal."""

    def on_batch(routes: Routes, batch: Batch) -> list[T]:
        return [work(block) for block in routes.blocks(batch)]

    batches = routes.links.batches(states, goals)
    for results in cores_for(routes.links).map(on_batch, routes, batches):
        yield from results
