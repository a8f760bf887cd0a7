"""Seeded worlds with known rewards. Each is a `Problem` with a reward and no expert yet."""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.spatial import Delaunay, KDTree

from cvxbirl.agents.demand import DRAWN
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.agents.shortest_routes import ShortestRoutes
from cvxbirl.agents.soft import Soft
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import positive, whole
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.labels import choice
from cvxbirl.model.mdp import MDP, check_size
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import NONE, Array, Seed, Sparse
from cvxbirl.planning.sampling import check_sample_size

CELLS_PER_OBJECT = 50  # in objectworld, for each colour
# The highway's actions: what each adds to the lane, and to the speed.
DRIVING = {"keep": (0, 0), "left": (-1, 0), "right": (1, 0), "faster": (0, 1), "slower": (0, -1)}


@needs_memory("building the world", "states")
def gridworld(size: int = 8, discount: float = 0.95, slip: float = 0.3, rng: Seed = 0) -> Problem:
    """A grid with a feature for each of 16 blocks of cells, and standard normal weights.

    The intended move happens, except that with probability `slip` a uniform one does.
    """
    mdp = _grid(whole(size, "size", 4), discount, slip)
    row, column = np.divmod(np.arange(size * size), size)
    cell = row * 4 // size * 4 + column * 4 // size
    features = sp.csr_array((np.ones(len(cell)), (np.arange(len(cell)), cell)))
    names = [f"cell_{letter}{number}" for letter in "abcd" for number in range(1, 5)]
    weights = np.random.default_rng(rng).standard_normal(16)
    return Problem(mdp, None, features, names, features @ weights)


@needs_memory("building the world", "states")
def objectworld(
    size: int = 16, discount: float = 0.9, slip: float = 0.3, rng: Seed = 0, *, colours: int = 2
) -> Problem:
    """A grid with coloured objects, after Levine, Popović and Koltun (2011).

    A cell pays 1 within 3 of a red object and 2 of a blue one, and -1 within 3 of a red one
    alone. Each feature sees only one colour, so no weights fit the reward exactly. Further
    `colours` only distract: each adds objects and five features, and changes no reward.
    """
    mdp = _grid(whole(size, "size", 4), discount, slip)
    cells = np.column_stack(np.divmod(np.arange(size * size), size))
    each = max(1, len(cells) // CELLS_PER_OBJECT)
    if whole(colours, "colours", 2) * each > len(cells):
        raise InputError(f"colours must be at most {len(cells) // each}: a cell holds one object.")
    places = np.random.default_rng(rng).permutation(cells)
    objects = {"red": places[0 : 2 * each : 2], "blue": places[1 : 2 * each : 2]}
    for colour in range(2, colours):
        objects[f"colour_{colour + 1}"] = places[colour * each : (colour + 1) * each]
    distance = {colour: KDTree(own).query(cells)[0] for colour, own in objects.items()}
    features = {
        f"{colour}_within_{reach}": distance[colour] <= reach
        for colour in objects
        for reach in range(1, 6)
    }
    reward = (distance["red"] <= 3) * np.where(distance["blue"] <= 2, 1.0, -1.0)
    return Problem(mdp, None, np.column_stack(list(features.values())), list(features), reward)


@needs_memory("building the world", "lanes or speeds")
def highway(
    lanes: int = 3,
    speeds: int = 3,
    spacing: int = 4,
    discount: float = 0.9,
    slip: float = 0.3,
    rng: Seed = 0,
) -> Problem:
    """Overtake slower cars without hitting them, after Abbeel and Ng (2004).

    The cars are `spacing` lengths apart, each in a random lane. A state is the driver's lane and
    speed, the gap to the next car, and the lanes of the next two. A step closes the gap by the
    speed, and an action changes the lane or the speed by one. A change of lane fails with a chance
    that rises from 0 at the lowest speed to `slip` at the highest. Passing a car in its own lane is
    a collision. The driver likes speed and the right-hand lane, by amounts that `rng` varies.
    """
    if whole(spacing, "spacing", 1) < whole(speeds, "speeds", 2):
        raise InputError(f"spacing must be at least speeds, {speeds}: a step passes one car.")
    if positive(slip, "slip", or_zero=True) > 1:
        raise InputError(f"slip must be a probability, not {slip}.")
    shape = (whole(lanes, "lanes", 2), speeds, spacing, lanes, lanes)
    n_states = math.prod(shape)
    check_size(n_states, len(DRIVING))
    # The axes are the state, the action, whether a change of lane fails, and a new car's lane.
    lane, gear, gap, near, far = np.indices(shape).reshape(len(shape), -1, 1, 1, 1)
    steer, accelerate = np.array(list(DRIVING.values())).T.reshape(2, -1, 1, 1)
    fails = np.array([[False], [True]])
    risk = slip * gear / (speeds - 1)
    chances = np.where(fails, risk, 1 - risk) * np.full((len(DRIVING), 1, lanes), 1 / lanes)
    next_lane = np.where(fails, lane, (lane + steer).clip(0, lanes - 1))
    passes = gear >= gap  # both count from 0, for a speed and a gap of 1
    after = (
        next_lane,
        (gear + accelerate).clip(0, speeds - 1),
        (gap - gear - 1) % spacing,
        np.where(passes, far, near),
        np.where(passes, np.arange(lanes), far),
    )
    successors = np.ravel_multi_index(np.broadcast_arrays(*after), shape).reshape(-1, 2 * lanes)
    transitions = _rows(successors, chances.reshape(successors.shape), n_states)
    states = [
        "lane {}, speed {}, gap {}, cars in {} and {}".format(*np.add(state, 1))
        for state in np.ndindex(shape)
    ]
    mdp = MDP(transitions, discount, states=states, actions=DRIVING)
    features = {
        "collision_cost": -(chances * (passes & (next_lane == near))).sum(axis=(2, 3)).round(14),
        **{f"lane_{number + 1}": lane[..., 0, 0] == number for number in range(lanes)},
        **{f"speed_{number + 1}": gear[..., 0, 0] == number for number in range(speeds)},
    }
    values = np.stack(np.broadcast_arrays(*features.values()), axis=-1)
    crash, right, haste = np.array([5, 0.5, 2]) * np.random.default_rng(rng).uniform(0.5, 1.5, 3)
    weights = np.concatenate([[crash], np.linspace(0, right, lanes), np.linspace(0, haste, speeds)])
    return Problem(mdp, None, values, list(features), values @ weights)


@needs_memory("building the world", "states, successors or features")
def random_model(
    states: int = 100,
    actions: int = 4,
    successors: int = 5,
    features: int = 8,
    discount: float = 0.95,
    rng: Seed = 0,
) -> Problem:
    """A random sparse graph, with standard normal state-action features and unit-length weights."""
    check_size(whole(states, "states", 1), whole(actions, "actions", 1))
    generator = np.random.default_rng(rng)
    shape = (states * actions, whole(successors, "successors", 1))
    chances = generator.dirichlet(np.ones(successors), shape[0])
    mdp = MDP(_rows(generator.integers(states, size=shape), chances, states), discount)
    values = generator.standard_normal((states, actions, whole(features, "features", 1)))
    weights = generator.standard_normal(features)
    names = [f"feature_{number}" for number in range(features)]
    return Problem(mdp, None, values, names, values @ weights / np.linalg.norm(weights))


@needs_memory("building the world", "ages")
def machine_replacement(ages: int = 30, discount: float = 0.95, rng: Seed = 0) -> Problem:
    """Keep a machine whose upkeep rises with wear, or pay to replace it, after Rust (1987)."""
    check_size(whole(ages, "ages", 3), 2)
    age = np.arange(ages)
    later = np.minimum(np.outer(age, [1, 0]).reshape(-1, 1) + np.arange(3), ages - 1)
    transitions = _rows(later, np.array([0.35, 0.6, 0.05]), ages)
    mdp = MDP(transitions, discount, actions=["keep", "replace"])
    features = np.zeros((ages, 2, 2))
    features[:, 1, 0] = -1
    features[:, 0, 1] = -age / ages
    weights = np.array([6.0, 2.0]) * np.random.default_rng(rng).uniform(0.8, 1.2, 2)
    return Problem(mdp, None, features, ["replacement_cost", "upkeep_cost"], features @ weights)


@needs_memory("building the world", "links")
def road_network(links: int = 300, goals: int = 5, rng: Seed = 0) -> Problem:
    """Route choice at discount 1: a state is a directed link, and an action the next turn.

    Each goal is a terminal state, entered by the action "arrive" from the links into a junction.
    """
    check_size(whole(links, "links", 20), 5)  # some junction has four exits or more
    generator = np.random.default_rng(rng)
    points, tail, head = _streets(links, generator)
    if whole(goals, "goals", 1) > len(points):
        raise InputError(f"goals must be at most the number of junctions, {len(points)}.")
    n_links = len(tail)
    exits = np.bincount(tail)
    n_actions = exits.max() + 1
    link, turn = np.nonzero(np.arange(n_actions) < exits[head][:, None])
    onto = np.searchsorted(tail, head[link]) + turn
    goal_at = np.full(len(points), -1)
    goal_at[generator.choice(len(points), goals, replace=False)] = np.arange(goals)
    last = np.flatnonzero(goal_at[head] >= 0)
    pairs = np.append(link * n_actions + turn, last * n_actions + n_actions - 1)
    successors = np.append(onto, n_links + goal_at[head[last]])
    size = n_links + goals
    mdp = MDP(
        sp.csr_array((np.ones(len(pairs)), (pairs, successors)), shape=(size * n_actions, size)),
        1.0,
        terminal=np.arange(n_links, size),
        states=[*(f"{a}>{b}" for a, b in zip(tail, head)), *(f"goal_{n}" for n in range(goals))],
        actions=[*(f"exit_{n}" for n in range(n_actions - 1)), "arrive"],
    )
    heading = (points[head] - points[tail]) @ np.array([1, 1j])
    back = head[onto] == tail[link]
    left = (np.angle(heading[onto] / heading[link]) > np.pi / 4) & ~back
    length = np.abs(heading[onto]) / np.abs(heading).mean()
    features = np.zeros((size, n_actions, 4))
    features[link, turn] = -np.column_stack([length, np.ones(len(link)), left, back])
    names = ["length_cost", "junction_cost", "left_turn_cost", "u_turn_cost"]
    return Problem(mdp, None, features, names, features @ np.array([1.5, 1.0, 0.7, 3.0]))


WORLDS: dict[str, Callable[..., Problem]] = {
    "gridworld": gridworld,
    "objectworld": objectworld,
    "highway": highway,
    "random": random_model,
    "machine-replacement": machine_replacement,
    "road-network": road_network,
}
"""The worlds, by the names that a study uses."""

# In these the seed also draws the reward's weights. In the others it draws only the map.
DRAW_THEIR_WEIGHTS = ("gridworld", "highway", "random", "machine-replacement")


@needs_memory("demonstrating", "trajectories, steps or states")
def demonstrate(
    world: Problem,
    count: int = 200,
    horizon: int = 100,
    expert: str = "optimal",
    noise: float = 0.0,
    rng: Seed = 0,
) -> Problem:
    """The world with an expert's trajectories added.

    At discount 1 with several terminal states, each trajectory is bound for one of them, drawn
    uniformly.

    Args:
        world: any problem with a known reward.
        count: how many trajectories.
        horizon: the most decisions in one.
        expert: "optimal", or "soft" for the noisy expert that `causal-maxent` assumes.
        noise: the chance that a decision is made at random instead.
        rng: a seed or generator.
    """
    soft = choice(expert, ("optimal", "soft"), "expert") == "soft"
    if world.reward is None or positive(noise, "noise", or_zero=True) > 1:
        raise InputError("Demonstrating needs a known reward, and a noise from 0 to 1.")
    count = whole(count, "count", 1)
    horizon = whole(horizon, "horizon", 1)
    mdp = world.mdp
    generator = np.random.default_rng(rng)
    refuse_endless(mdp, "A simulated expert")
    check_sample_size(mdp, count, horizon)
    ends = _possible_goals(mdp)
    goals = np.sort(generator.choice(ends, count)) if len(ends) > 1 else np.full(count, NONE)
    agent = Soft() if soft else ShortestRoutes()
    reward = pair_reward(mdp, world.reward)
    demos = agent.simulate(mdp, reward, np.full(count, DRAWN), goals, horizon, generator, noise)
    return world.replace(demos=demos)


def _possible_goals(mdp: MDP) -> list[int]:
    """At discount 1, the terminal states that some state is sure to reach."""
    ends = np.flatnonzero(mdp.ends & ~mdp.closed & ~mdp.horizons & (mdp.discount == 1))
    certain = RouteChoice.suits(mdp)  # then whatever enters an end is sure to reach it
    return [goal for goal in ends.tolist() if certain or open_pairs(mdp, goal).any()]


def _rows(successors: Array, chances: Array, n_states: int) -> Sparse:
    """A matrix with one row for each row of successors. Repeated ones are summed."""
    starts = np.arange(0, successors.size + 1, successors.shape[1])
    data = np.broadcast_to(chances, successors.shape).flatten()
    return sp.csr_array((data, successors.ravel(), starts), shape=(len(successors), n_states))


def _grid(size: int, discount: float, slip: float) -> MDP:
    """A square grid. With chance `slip` the move is a random one, and a wall stops a move."""
    check_size(size * size, 4)
    if positive(slip, "slip", or_zero=True) > 1:
        raise InputError(f"slip must be a probability, not {slip}.")
    row, column = np.divmod(np.arange(size * size, dtype=np.int32), size)
    moves = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
    to = np.column_stack(
        [
            (row + r).clip(0, size - 1) * size + (column + c).clip(0, size - 1)
            for r, c in moves.values()
        ]
    )
    chances = np.tile(slip / 4 + (1 - slip) * np.eye(4), (size * size, 1))
    transitions = _rows(np.repeat(to, 4, axis=0), chances, size * size)
    transitions.sum_duplicates()
    transitions.data = transitions.data.round(14)  # short decimals keep exact ties exact
    return MDP(transitions, discount, actions=moves)


def _streets(links: int, generator: np.random.Generator) -> tuple[Array, Array, Array]:
    """Junctions, and the tail and head of each link: two-way streets on a planar map."""
    points = generator.random((links * 2 // 7, 2))
    triangles = Delaunay(points).simplices
    sides = np.sort(np.vstack([triangles[:, :2], triangles[:, 1:], triangles[:, ::2]]), axis=1)
    streets = np.unique(sides, axis=0)
    lengths = np.linalg.norm(points[streets[:, 0]] - points[streets[:, 1]], axis=1)
    # A spanning tree keeps the map connected; the shortest other streets complete it.
    tree = sp.csgraph.minimum_spanning_tree(sp.csr_array((lengths, streets.T), (len(points),) * 2))
    spare = np.ravel(sp.csr_array(tree + tree.T)[streets[:, 0], streets[:, 1]]) == 0
    streets = streets[np.lexsort((lengths, spare))[: links // 2]]
    tail, head = np.unique(np.vstack([streets, streets[:, ::-1]]), axis=0).T
    return points, tail, head
