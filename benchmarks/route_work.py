"""Route choice beyond the plain fit. Each function measures one draw, from the seed `rng`."""

import numpy as np
import psutil
from measure import peak_gigabytes, timed
from rows import Row

import cvxbirl as cb
from cvxbirl.likelihoods.route_choice import Trips
from cvxbirl.numerics.workers import cluster_at

TRUTH = np.array([1.5, 1.0, 0.7, 3.0])  # the weights of `worlds.road_network`
DISCOUNT = 0.95


def _trips(links, goals, count, rng):
    world = cb.worlds.road_network(links, goals, rng)
    return cb.worlds.demonstrate(world, count, expert="soft", rng=rng)


def _discounted(problem):
    return problem.replace(mdp=problem.mdp.replace(discount=DISCOUNT))


def _fit(problem):
    return timed(lambda: cb.fit(problem, "causal-maxent"))


def discounted_routes(links=7000, goals=400, *, rng):
    """1,000 trips, fitted at a discount of 0.95 and at 1. Memory is that of the whole process."""
    small = _trips(2000, 5, 20, rng)  # large enough to load the compiled loops
    for problem in small, _discounted(small):
        _fit(problem)
    problem = _trips(links, goals, 1000, rng)
    undiscounted, _ = _fit(problem)
    seconds, fit = _fit(_discounted(problem))
    assert np.isfinite(fit.standard_errors).all()
    return {"seconds": seconds, "seconds, discount 1": undiscounted, "GB": peak_gigabytes()}


def stacked_groups(groups=50, *, rng):
    """`stack` of one trip to a group and then a fit, with so many groups and six times as many."""
    trips = _trips(500, 100, 6 * groups, rng)
    order = np.random.default_rng(rng).permutation(len(trips.demos))
    each = [trips.replace(demos=trips.demos.select([trip])) for trip in order]

    def seconds(count):
        return timed(lambda: _fit(cb.stack(dict(enumerate(each[:count])))), repeats=2)[0]

    few, many = seconds(groups), seconds(6 * groups)
    return {"seconds": many, "seconds, a sixth of the groups": few, "ratio": many / few}


def flawless_travellers(*, rng):
    """5,000 links and 300 goals, with an optimal expert and a soft one."""
    _fit(_trips(2000, 5, 20, rng))
    city = cb.worlds.road_network(5000, 300, rng)
    soft, optimal = (
        _fit(cb.worlds.demonstrate(city, 1200, 1000, expert, rng=rng))[0]
        for expert in ("soft", "optimal")
    )
    return {"seconds": optimal, "seconds, soft expert": soft, "ratio": optimal / soft}


def worker_memory(evaluations=60, *, rng):
    """What a Dask worker with two threads gains in memory, after as many evaluations to settle."""
    from distributed import Client, LocalCluster

    trips = Trips(_trips(8000, 70, 280, rng))
    settings = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    megabytes = []
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
        cluster_at(cluster.scheduler_address) as trips.workers,
    ):
        for _ in range(2):
            for step in range(evaluations):
                trips.at(TRUTH + step / 1000)
            (used,) = client.run(lambda: psutil.Process().memory_info().rss).values()
            megabytes.append(used / 1e6)
    return {"MB gained": megabytes[1] - megabytes[0], "MB": megabytes[1]}


SECTIONS = {
    "goals": [
        Row(stacked_groups, (), "`stack` and a fit, 300 groups against 50", 3),
        Row(discounted_routes, (), "7,000 links, 400 goals, discount 0.95", 1),
        Row(flawless_travellers, (), "5,000 links, 300 goals, an optimal expert", 1),
        Row(worker_memory, (), "a Dask worker with two threads", 1),
    ]
}
