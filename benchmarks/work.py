"""cvxbirl on its own. Each function measures one draw of a row, made from the seed `rng`."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from convex_shapes import grid, restarting_grid, wide_model
from measure import peak_gigabytes, timed, unit
from route_shapes import network, route_unit, trips_on

import cvxbirl as cb

COMPILED = 1600  # states: enough for the compiled planner
BUS_TYPES = ((6.0, 2.0), (2.5, 2.0))  # the costs of replacement and of upkeep


def _world(shape, states, discount, rng=0):
    if shape == "grid":
        return cb.worlds.gridworld(round(states**0.5), discount, rng=rng)
    return cb.worlds.random_model(states, features=16, discount=discount, rng=rng)


@cache
def _warm_up(method, shape="grid"):
    """A small fit, so that imports and compiling are left out of the times."""
    cb.fit(cb.worlds.demonstrate(_world(shape, COMPILED, 0.5), 50, 20, "soft"), method)


def _fit(problem, method, **options):
    _warm_up(method)
    return timed(lambda: cb.fit(problem, method, **options))


def _cost(world, seconds):
    cost = {"seconds": seconds, "GB": peak_gigabytes()}
    if "up" in world.mdp.actions:  # a random graph's factors would be dense
        cost["units"] = seconds / unit(world.mdp, cb.plan(world.mdp, world.reward, 1e-3).policy)
    return cost


def _ratio(seconds, name, baseline):
    return {"seconds": seconds, f"seconds, {name}": baseline, "ratio": seconds / baseline}


def fitting(method, states, shape="grid", discount=0.95, expert="soft", *, rng):
    """200 trajectories of 100 steps."""
    _warm_up(method, shape)
    world = _world(shape, states, discount, rng)
    problem = cb.worlds.demonstrate(world, expert=expert, rng=rng)
    seconds, fit = timed(lambda: cb.fit(problem, method))
    gap = fit.gap / max(abs(fit.objective), 1)
    return _cost(world, seconds) | {"iterations": fit.iterations, "largest relative gap": gap}


def per_state(method, states, *, rng):
    """Each fit has a model of its own, so that neither gains from what the other worked out."""
    baseline, _ = _fit(grid(states, rng=rng), method)
    seconds, _ = _fit(grid(states, rng=rng).replace(features=None), method)
    return _ratio(seconds, "16 features", baseline) | {"GB": peak_gigabytes()}


def restarting(method, states, *, rng):
    baseline, _ = _fit(grid(states, rng=rng), method)
    seconds, _ = _fit(restarting_grid(states, rng=rng), method)
    return _ratio(seconds, "no restart", baseline) | {"GB": peak_gigabytes()}


def wide(method, states, *, rng):
    baseline, _ = _fit(wide_model(states, rng=rng), "boltzmann")
    seconds, _ = _fit(wide_model(states, rng=rng), method)
    return _ratio(seconds, "`boltzmann`", baseline) | {"GB": peak_gigabytes()}


def memory(method, build, size, *, rng):
    """With no warm-up, which would add to the peak."""
    problem = build(size, rng=rng)
    seconds, _ = timed(lambda: cb.fit(problem, method))
    return {"seconds, with imports": seconds, "GB": peak_gigabytes()}


def auto(method, states, *, rng):
    """What the default prior adds to a flat one. A draw on which it is not flat has no ratio."""
    problem = grid(states, rng=rng)
    if _fit(problem, method)[1].provenance["auto_weight"] is not None:
        return {}
    turns = [[_fit(problem, method, prior=p)[0] for p in (None, cb.priors.Flat())] for _ in "12"]
    seconds, baseline = np.min(turns, axis=0)
    return _ratio(seconds, "`Flat`", baseline) | {"flat on seeds": str(rng)}


def two_types(buses, months, *, rng):
    """Two thirds of the buses are of the first type."""
    world, generator, trips = cb.worlds.machine_replacement(), np.random.default_rng(rng), []
    for count, costs in zip((buses - buses // 3, buses // 3), BUS_TYPES):
        fleet = world.replace(reward=world.features.reward(np.array(costs)))
        trips += cb.worlds.demonstrate(
            fleet, count, months, "soft", 0, generator
        ).demos.trajectories
    baseline, _ = _fit(world.replace(demos=trips), "causal-maxent")
    problem = world.replace(demos=trips)
    return _ratio(timed(lambda: cb.fit_mixture(problem, 2))[0], "one type", baseline)


def routes(links, goals, trips, optimal_too=False, *, rng):
    small = network(COMPILED, 5)
    trips_on(small, 20, expert="optimal")
    cb.fit(trips_on(small, 20), "causal-maxent").forecast().table()
    world, seconds = network(links, goals, rng), {}
    seconds["`demonstrate`"], problem = timed(lambda: trips_on(world, trips, rng))
    if optimal_too:
        seconds["the same, optimal"], _ = timed(lambda: trips_on(world, trips, rng, "optimal"))
    seconds["fit"], fit = timed(lambda: cb.fit(problem, "causal-maxent"))
    seconds["`score`"], _ = timed(lambda: fit.score(problem))
    seconds["forecast"], _ = timed(lambda: fit.forecast().flows)
    figures = {"fit, seconds": seconds["fit"], "GB": peak_gigabytes()}
    yardstick = route_unit(world)
    figures |= {f"{name}, units": taken / yardstick for name, taken in seconds.items()}
    truth = np.linalg.lstsq(world.features.matrix.toarray(), world.reward.ravel())[0]
    miss = np.abs((fit.weights - truth) / fit.standard_errors).max()
    return figures | {"largest error, in standard errors": miss}


def comparing(links, goals, trips, *, rng):
    problem = trips_on(network(links, goals, rng), trips, rng)
    seconds, table = timed(lambda: cb.compare(problem))
    refused = table[table["error"].notna()]
    return {
        "seconds": seconds,
        "GB": peak_gigabytes(),
        "methods refused": len(refused),
        "largest wait for a refusal, seconds": max(refused["seconds"], default=0),
    }


def proving(states, policy, *, rng):
    """A reward drawn for each pair, so that gaps are strict and no exact solve is needed."""
    small = _world("grid", COMPILED, 0.5).mdp
    cb.certify(small, np.arange(COMPILED), np.zeros(COMPILED))
    world = _world("grid", states, 0.95, rng)
    mdp = world.mdp
    reward = world.reward[:, None] + np.random.default_rng(rng).normal(0, 0.1, mdp.shape)
    actions = cb.plan(mdp, reward).policy * (policy == "planned")
    seconds, certificate = timed(lambda: cb.certify(mdp, reward, actions))
    figures = {"verdict": certificate.verdict} | _cost(world, seconds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "proof.json"
        figures["save, seconds"], _ = timed(lambda: certificate.save(path))
        figures["file, MB"] = path.stat().st_size / 1e6
        figures["`verify`, seconds"], _ = timed(lambda: cb.verify(path))
    return figures


def reward_set(states, *, rng):
    world = cb.worlds.random_model(states, rng=rng)
    policy = cb.plan(world.mdp, world.reward).policy
    built, rewards = timed(lambda: cb.RewardSet(world.mdp, policy, world.features))
    queries = {
        "ranges": rewards.ranges,
        "widest_margin": rewards.widest_margin,
        "nearest": lambda: rewards.nearest(np.ones(8)),
        "worst_regret": lambda: rewards.worst_regret(0 * policy),
        "conflict": lambda: cb.RewardSet(world.mdp, np.roll(policy, 1), world.features).conflict(),
    }
    seconds = {f"`{name}`, seconds": timed(query)[0] for name, query in queries.items()}
    return {"building, seconds": built} | seconds | {"GB": peak_gigabytes()}


def cache_use(method, size, *, rng):
    problem = grid(size**2, rng=rng)
    (on, cached), (off, plain) = (
        timed(lambda c=c: cb.fit(problem, method, cache=c), 3) for c in (True, False)
    )
    return {"plans": cached.plans, "plans without": plain.plans, "speed-up": off / on}


def loading(rows, *, rng):
    """A random model, so that every probability is distinct. It is written in another process."""
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write_model, rows, folder, rng).result()
        seconds, _ = timed(lambda: cb.load(folder))
    return {"seconds": seconds, "GB": peak_gigabytes()}


def _write_model(rows, folder, rng):
    cb.save(cb.Problem(cb.worlds.random_model(rows // 20, features=1, rng=rng).mdp), folder)
