"""cvxbirl on its own. Each function measures one row, and runs in a process of its own."""

import tempfile
from pathlib import Path

import numpy as np
from measure import peak_gigabytes, timed, unit

import cvxbirl as cb


def _world(shape, states, discount):
    if shape == "grid":
        return cb.worlds.gridworld(round(states**0.5), discount)
    return cb.worlds.random_model(states, features=16, discount=discount)


def _method(name):
    likelihoods, prior = cb.likelihoods, cb.priors.Gaussian(1)
    per_state = {
        "causal-maxent, per state": likelihoods.CausalMaxEnt(),
        "boltzmann, per state": likelihoods.Boltzmann(),
    }
    return per_state[name] * prior if name in per_state else name


def _row(world, seconds, **more):
    row = {"seconds": seconds, "GB": peak_gigabytes()}
    if "up" in world.mdp.actions:  # a random graph's factors would be dense
        row["units"] = seconds / unit(world.mdp, cb.plan(world.mdp, world.reward, 1e-3).policy)
    return row | more


def fitting(method, states, shape="grid", discount=0.95, expert="soft"):
    """200 trajectories of 100 steps. A small fit first leaves compile time out."""
    cb.fit(cb.worlds.demonstrate(_world(shape, 1600, 0.9), 20, 20, "soft"), method.split(",")[0])
    world = _world(shape, states, discount)
    problem = cb.worlds.demonstrate(world, expert=expert)
    problem = problem.replace(features=None) if "per state" in method else problem
    seconds, fit = timed(
        lambda: cb.fit(problem, _method(method)),
        3 if states < 5000 or (method == "causal-maxent" and states < 50_000) else 1,
    )
    return _row(
        world, seconds, iterations=fit.iterations, **{"relative gap": fit.gap / abs(fit.objective)}
    )


def proving(states, policy="planned"):
    """A reward drawn for each pair, so that gaps are strict and no exact solve is needed."""
    cb.certify(small := _world("grid", 1600, 0.9).mdp, np.arange(1600), np.zeros(small.n_states))
    world = _world("grid", states, 0.95)
    mdp = world.mdp
    reward = world.reward[:, None] + np.random.default_rng(0).normal(0, 0.1, mdp.shape)
    actions = cb.plan(mdp, reward).policy * (policy == "planned")
    seconds, certificate = timed(lambda: cb.certify(mdp, reward, actions))
    row = _row(world, seconds, verdict=certificate.verdict)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "proof.json"
        row["save s"], _ = timed(lambda: certificate.save(path))
        row["verify s"], _ = timed(lambda: cb.verify(path))
        return row | {"file MB": path.stat().st_size / 1e6, "GB to verify": peak_gigabytes()}


def reward_set(states):
    world = cb.worlds.random_model(states)
    policy = cb.plan(world.mdp, world.reward).policy
    built, rewards = timed(lambda: cb.RewardSet(world.mdp, policy, world.features))
    queries = {
        "ranges s": rewards.ranges,
        "widest margin s": rewards.widest_margin,
        "nearest s": lambda: rewards.nearest(np.ones(8)),
        "worst regret s": lambda: rewards.worst_regret(0 * policy),
        "conflict s": lambda: cb.RewardSet(
            world.mdp, np.roll(policy, 1), world.features
        ).conflict(),
    }
    return (
        {"build s": built}
        | {name: timed(query)[0] for name, query in queries.items()}
        | {"GB": peak_gigabytes()}
    )


def routes(links, goals, trips):
    world = cb.worlds.road_network(links, goals)
    problem = cb.worlds.demonstrate(world, trips, 1000, "soft")
    seconds, fit = timed(lambda: cb.fit(problem, "causal-maxent"))
    truth = np.linalg.lstsq(world.features.matrix.toarray(), world.reward.ravel())[0]
    miss = np.abs((fit.weights - truth) / fit.standard_errors).max()
    return {"seconds": seconds, "GB": peak_gigabytes(), "largest error, in standard errors": miss}


def cache(size, method):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(size), expert="soft")
    (on, cached), (off, plain) = (
        timed(lambda c=c: cb.fit(problem, method, cache=c), 4) for c in (True, False)
    )
    return {
        "plans": cached.plans,
        "hits": cached.cache_hits,
        "plans without": plain.plans,
        "speed-up": off / on,
    }


def loading(rows):
    """A random model, so that every probability is distinct. It is written in another process."""
    from concurrent.futures import ProcessPoolExecutor

    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write_model, rows, folder).result()
        seconds, _ = timed(lambda: cb.load(folder))
    return {"seconds": seconds, "GB": peak_gigabytes()}


def _write_model(rows, folder):
    cb.save(cb.Problem(cb.worlds.random_model(rows // 20, features=1).mdp), folder)
