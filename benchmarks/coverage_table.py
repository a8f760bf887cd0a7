"""How often default intervals miss, and default tests reject: python benchmarks/coverage_table.py

Each row simulates many samples from a known truth. A cell is the share of 95% intervals that held
it, averaged over the weights or figures, or for a test the share of true hypotheses rejected at 5%.
Arguments: the number of samples (200), and a word that the rows' names must contain.
tests/test_coverage.py runs the rows marked `quick` on fewer samples.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.stats import norm

import cvxbirl as cb

TEST = "test rejects"
WORST = "worst weight"
COLUMNS = "weights", WORST, "forecasts", "draws", "regret bound", TEST
DRAWS, DRAWS_EVERY = 100, 4  # they take the longest, so only every fourth sample has them
SWEEPS = 100  # of value iteration; the discounts are at most 0.9


@dataclass(frozen=True)
class Row:
    """`sample(seed)` gives, for each kind of interval, which of them held the truth."""

    sample: Callable[[int], dict]
    quick: bool = False


def holds(low, high, truth):
    """A missing interval is a miss."""
    return np.atleast_1d((np.asarray(low) <= truth) & (truth <= np.asarray(high)))


@cache
def small_world(size):
    return cb.worlds.random_model(10, 3, 3, size, 0.9)


def people(world, weights, count, steps, seed, spread=0.0, expert="soft"):
    """Trajectories of people whose last weight varies by `spread`, simulated without cvxbirl."""
    generator, mdp = np.random.default_rng(seed), world.mdp
    own = np.zeros((count, 1)) + weights
    own[:, -1] += spread * generator.standard_normal(count)
    rewards = (own @ world.features.matrix.T).reshape(count, *mdp.shape)
    moves, values = (
        mdp.transitions.toarray().reshape(*mdp.shape, -1),
        np.zeros((count, mdp.n_states)),
    )
    for _ in range(SWEEPS):
        q = rewards + mdp.discount * np.tensordot(values, moves, (1, 2))
        values = np.logaddexp.reduce(q, axis=2) if expert == "soft" else q.max(axis=2)
    state, walks = generator.choice(mdp.n_states, count, p=mdp.start), []
    for _ in range(steps):
        action = (
            q[np.arange(count), state] + generator.gumbel(size=(count, mdp.n_actions))
        ).argmax(1)
        walks.append(np.column_stack([state, action]))
        state = (moves[state, action].cumsum(axis=1) > generator.random((count, 1))).argmax(axis=1)
    return world.replace(demos=np.stack(walks, axis=1), reward=None)


@cache
def population_weights(weights, steps, spread):
    """What one fit to everyone would find. If people differ, that is what intervals are about."""
    if not spread:
        return np.array(weights)
    everyone = people(small_world(len(weights)), weights, 6000, steps, 10**6, spread)
    return cb.fit(everyone, "causal-maxent", restarts=0).weights


def choices(weights, count, steps, seed, spread=0.0, method="causal-maxent"):
    """Weights, a forecast, posterior draws, and the test that the last weight is as it is."""
    world, truth = small_world(len(weights)), population_weights(weights, steps, spread)
    expert = "boltzmann" if method == "boltzmann" else "soft"
    problem = people(world, weights, count, steps, seed, spread, expert)
    # Only `boltzmann` has local maxima here. Elsewhere restarts would just take time.
    fit = cb.fit(problem, method, restarts=None if method == "boltzmann" else 0)

    def figures(w):
        forecast = fit.forecast(start=world.mdp.start, weights=w)
        return [forecast.welfare, forecast.flows[:, 0].sum(), forecast.stationary[:, 1].sum()]

    table = fit.table()
    found = {"weights": holds(table.low, table.high, truth)}
    found["forecasts"] = holds(*fit.interval(figures), figures(truth))
    if fit.prior == "Flat()":  # the test refuses any other
        held = cb.priors.Flat() * cb.priors.Fixed({world.feature_names[-1]: truth[-1]})
        smaller = cb.fit(problem, method, prior=held, restarts=0)
        found[TEST] = [cb.likelihood_ratio(smaller, fit).p_value < 0.05]
    if seed % DRAWS_EVERY == 0:
        found |= judged_draws(problem, method, world, truth, seed)
    return found


def judged_draws(problem, method, world, truth, seed):
    """Whether the draws' intervals held the weights, and their bound a uniform policy's regret."""
    posterior = cb.sample_posterior(problem, method, DRAWS, 1, seed, workers=1)
    table, uniform, start = posterior.table(), world.mdp.uniform_policy, world.mdp.start
    reward = world.features.reward(truth)
    regret = start @ (cb.plan(world.mdp, reward).values - cb.evaluate(world.mdp, reward, uniform))
    return {
        "draws": holds(table.low, table.high, truth),
        "regret bound": [regret <= posterior.regret_bound(uniform, start=start)],
    }


def alternating(size, magnitude):
    return tuple(magnitude * (-1.0) ** np.arange(size))


def drivers(count, trips, seed):
    """Each driver has a taste of their own, and their trips are one cluster."""
    weights, steps, spread = (0.8, 0), 20, 0.5
    world, truth = small_world(2), population_weights(weights, steps, spread)
    generator = np.random.default_rng(seed)
    tastes = np.repeat(spread * generator.standard_normal(count), trips)
    problem = people(
        world, np.add(weights, np.outer(tastes, [0, 1])), len(tastes), steps, generator
    )
    problem = problem.replace(
        demos=cb.Demonstrations(problem.demos, clusters=np.repeat(range(count), trips))
    )
    fit = cb.fit(problem, "causal-maxent", restarts=0)
    table = fit.table()
    found = {"weights": holds(table.low, table.high, truth)}
    held = cb.priors.Flat() * cb.priors.Fixed({world.feature_names[-1]: truth[-1]})
    smaller = cb.fit(problem, "causal-maxent", prior=held, restarts=0)
    return found | {TEST: [cb.likelihood_ratio(smaller, fit).p_value < 0.05]}


def two_restrictions(count, seed):
    """The last two of three weights are 0, and people differ in one of them."""
    weights = (0.8, 0, 0)
    problem, truth = (
        people(small_world(3), weights, count, 50, seed, 0.5),
        population_weights(weights, 50, 0.5),
    )
    held = cb.priors.Fixed(dict(zip(problem.feature_names[1:], truth[1:])))
    fits = (
        cb.fit(problem, "causal-maxent", prior=cb.priors.Flat() * p, restarts=0)
        for p in (held, cb.priors.Flat())
    )
    return {TEST: [cb.likelihood_ratio(*fits).p_value < 0.05]}


def paths(count, seed):
    """`maxent` on certain moves, where its expert is the soft one with no discount."""
    age, steps, truth = np.arange(10), 20, np.array([3.0, 2.0])
    moves, features = np.zeros((10, 2, 10)), np.zeros((10, 2, 2))
    moves[age, 0, np.minimum(age + 1, 9)] = moves[:, 1, 0] = 1
    features[:, 1, 0], features[:, 0, 1] = -1, -age / 10
    world = cb.Problem(cb.MDP(moves, 0.9, np.eye(10)[0]), None, features, reward=features @ truth)
    timed = cb.worlds.demonstrate(
        world.with_horizon(steps, discount=1), count, steps, "soft", rng=seed
    )
    walks = [np.column_stack([rows[:, 0] % 10, rows[:, 1]]) for rows in timed.demos]
    table = cb.fit(world.replace(demos=walks), "maxent").table()
    return {"weights": holds(table.low, table.high, truth)}


def judgements(weights, count, seed):
    world, generator = small_world(len(weights)), np.random.default_rng(seed)
    walks = cb.sample(world.mdp, world.mdp.uniform_policy, 2 * count, 5, rng=generator).trajectories
    reward = world.features.reward(np.array(weights))
    returns = np.array([reward[tuple(rows.T)] @ 0.9 ** np.arange(5) for rows in walks])
    first_wins = returns[::2] - returns[1::2] > generator.logistic(size=count)
    pairs = [
        pair if wins else pair[::-1] for wins, pair in zip(first_wins, zip(walks[::2], walks[1::2]))
    ]
    table = cb.fit(world.replace(preferences=pairs), "bradley-terry").table()
    return {"weights": holds(table.low, table.high, weights)}


def discount(weights, count, steps, seed, spread=0.0):
    world = cb.worlds.random_model(8, 2, 3, len(weights), 0.7, rng=1)
    fit = cb.fit_discount(people(world, weights, count, steps, seed, spread), restarts=0)
    table = fit.table()
    found = {"discount": holds(*fit.discount_interval, 0.7)}
    return found | {"weights": holds(table.low, table.high, weights)}


def two_types(count, steps, seed, spread=0.0):
    world, generator = small_world(2), np.random.default_rng(seed)
    truth, first = np.array([[1.0, 0], [-0.5, 0]]), generator.binomial(count, 0.6)
    groups = [
        people(world, w, n, steps, generator, spread)
        for w, n in zip(truth, (first, count - first))
        if n
    ]
    return of_types(world.replace(demos=[walk for group in groups for walk in group.demos]), truth)


def steady_fleet(count, seed):
    """Five years of a fleet that has run for a hundred, so that a machine's age tells its type."""
    world, generator = cb.worlds.machine_replacement(25, 0.9), np.random.default_rng(seed)
    truth, first = np.array([[6.0, 3], [2, 3]]), generator.binomial(count, 0.6)
    walks = []
    for weights, n in zip(truth, (first, count - first)):
        typed = world.replace(reward=world.features.reward(weights))
        log = cb.worlds.demonstrate(typed, n, 105, "soft", rng=generator).demos
        walks += [walk[-5:] for walk in log]
    return of_types(world.replace(demos=walks), truth)


def of_types(problem, truth):
    """The type with the larger first weight has a share of 0.6."""
    mixture = cb.fit_mixture(problem, 2, starts=2)
    order = np.argsort([-fit.weights[0] for fit in mixture.fits])
    table = pd.concat([mixture.fits[t].table() for t in order])
    share, reach = mixture.shares[order[0]], 1.96 * mixture.share_errors[order[0]]
    found = {"weights": holds(table.low, table.high, truth.ravel())}
    return found | {"shares": holds(share - reach, share + reach, 0.6)}


@cache
def buses():
    """As many months as Rust's fourth group, with about as few replacements (33)."""
    world = cb.worlds.machine_replacement(ages=90, discount=0.9999)
    world = world.replace(mdp=world.mdp.replace(initial=np.eye(90)[0]))

    def figures(fit, w):
        now, halved = (fit.forecast(world, weights=w * [share, 1]) for share in (1, 0.5))
        at_prices = [fit.forecast(world, weights=[price, w[1]]) for price in (2, 13)]
        demands = [forecast.stationary[:, 1].sum() for forecast in (now, *at_prices)]
        return [*demands, halved.welfare - now.welfare]

    return world, np.array([10, 0.0023 * 90]), (37, 116), figures


@cache
def roads():
    """200 trips to 5 goals on 300 links: the cost of closing the busiest, and the detour's flow."""
    world = cb.worlds.road_network()
    truth = np.linalg.lstsq(world.features.matrix.toarray(), world.reward.ravel())[0]
    first = cb.fit(cb.worlds.demonstrate(world, 200, 200, "soft"), "causal-maxent")
    trips = first.forecast().demand
    passing = first.forecast().flows[:, :-1].sum(axis=1)
    passing[trips.starts] = 0
    closed = world.mdp.without([passing.argmax()])
    detour = (first.forecast(closed).flows - first.forecast().flows).sum(axis=1).argmax()

    def figures(fit, w):
        before, after = (fit.forecast(mdp, trips, w) for mdp in (world.mdp, closed))
        return [(after.welfare - before.welfare) / w[0], after.flows[detour].sum()]

    return world, truth, (200, 200), figures


def applied(case, seed):
    world, truth, size, figures = case()
    world = world.replace(reward=world.features.reward(truth))
    fit = cb.fit(cb.worlds.demonstrate(world, *size, "soft", rng=seed), "causal-maxent", restarts=0)
    table = fit.table()
    forecasts = holds(*fit.interval(partial(figures, fit)), figures(fit, truth))
    return {"weights": holds(table.low, table.high, truth), "forecasts": forecasts}


def with_gaps(seed):
    """The trips of `roads`, with each decision after the first lost one time in five."""
    world, truth, size, _ = roads()
    problem = cb.worlds.demonstrate(world, *size, "soft", rng=seed)
    demos = problem.demos
    is_seen = (np.random.default_rng([seed, 1]).random(len(demos.step)) > 0.2) | (demos.step == 0)
    table = cb.fit(problem.replace(demos=demos.where(is_seen)), "causal-maxent", restarts=0).table()
    return {"weights": holds(table.low, table.high, truth)}


def judged(problem, world, truth, seed, kinds):
    """The fit of an estimated model, and whether its weights and these kinds held the truth."""
    fit = cb.fit(problem, "causal-maxent", restarts=0)
    start = world.mdp.start

    def figures(model, w):
        forecast = fit.forecast(model, start, weights=w)
        return [forecast.welfare, forecast.stationary[:, 1].sum(), forecast.stationary[-1].sum()]

    table = fit.table()
    found = {"weights": holds(table.low, table.high, truth)}
    if "forecasts" in kinds:
        held = holds(*fit.interval(partial(figures, None)), figures(world, truth))
        found |= {"forecasts": held, "welfare": held[:1], "long-run shares": held[1:]}
    if "draws" in kinds and seed % DRAWS_EVERY == 0:
        found |= judged_draws(problem, "causal-maxent", world, truth, seed)
    return fit, found


@cache
def on_states(size):
    """With features on states, only the transitions tell the actions apart."""
    mdp = cb.worlds.random_model(size, 2, 3, 2, 0.9, rng=1).mdp
    features = np.random.default_rng(0).normal(size=(size, 2))
    return cb.Problem(mdp, None, features), np.array([2, -1.4])


def from_a_log(count, steps, seed, size):
    """A log is all there is: the model is estimated from it."""
    world, truth = on_states(size)
    demos = people(world, truth, count, steps, seed).demos
    problem = cb.estimate(demos, 0.9, states=range(size), actions=range(2), unseen="open")
    return problem.replace(features=world.features.given)


def logged(count, steps, seed, kinds=("forecasts", "draws"), size=8):
    world, truth = on_states(size)
    problem = from_a_log(count, steps, seed, size)
    fit, found = judged(problem, world, truth, seed, kinds)
    if fit.prior == "Flat()":
        held = cb.priors.Flat() * cb.priors.Fixed({fit.feature_names[-1]: truth[-1]})
        smaller = cb.fit(problem, "causal-maxent", prior=held, restarts=0)
        found[TEST] = [cb.likelihood_ratio(smaller, fit).p_value < 0.05]
    return found


def logged_change(count, steps, seed, size=8):
    """What halving the first weight does to welfare, and the welfare that the draws forecast."""
    world, truth = on_states(size)
    problem, start = from_a_log(count, steps, seed, size), world.mdp.start
    fit = cb.fit(problem, "causal-maxent", restarts=0)
    now, halved = (fit.forecast(world, start, truth * [share, 1]).welfare for share in (1, 0.5))
    effect = fit.effect(start=start, scale={fit.feature_names[0]: 0.5})
    table = fit.table()
    found = {"weights": holds(table.low, table.high, truth)}
    found["effect"] = holds(*effect.welfare_interval, halved - now)
    draws = cb.sample_posterior(problem, "causal-maxent", DRAWS, 1, seed, workers=1)
    return found | {"draws' welfare": holds(*draws.forecast(start=start).interval("welfare"), now)}


@cache
def path_weights(steps, size):
    """Chance moves bias `maxent`, so its truth is what it finds from everyone in the true model."""
    return cb.fit(people(*on_states(size), 20_000, steps, 10**6), "maxent", restarts=0).weights


def logged_paths(count, steps, seed, size=8):
    table = cb.fit(from_a_log(count, steps, seed, size), "maxent", restarts=0).table()
    return {"weights": holds(table.low, table.high, path_weights(steps, size))}


@cache
def market(boost):
    """Entry and exit. Demand is an AR(1) in 10 levels, which serving raises by `boost`."""
    levels, truth = np.arange(1, 11.0), np.array([-2.5, 0.45, 4.0])
    cuts = np.r_[-np.inf, levels[:-1] + 0.5, np.inf]
    means = 5.5 + 0.85 * (levels - 5.5)
    laws = [np.diff(norm.cdf(cuts - means[:, None] - boost * serves), axis=1) for serves in (0, 1)]
    moves = np.stack([np.kron(law, np.eye(2)[[a, a]]) for a, law in enumerate(laws)], axis=1)
    features = np.zeros((20, 2, 3))
    features[:, 1] = np.column_stack([np.ones(20), np.repeat(levels, 2), np.tile([-1, 0], 10)])
    world = cb.Problem(cb.MDP(moves, 0.95), None, features, ["fixed", "demand", "entry"])
    return world.replace(reward=world.features.reward(truth)), truth


def profit(cells, choice):
    terms = {"fixed": 1, "demand": cells["demand"], "entry": cells["active"] - 1}
    return terms | dict(cells.filter(["coin"])) if choice == "1" else {}


def firms(count, seed, boost=0.0, coin=False):
    """Ten years of each firm. With `coin`, the test of a covariate that is a coin's toss."""
    world, truth = market(boost)
    demos = cb.worlds.demonstrate(world, count, 10, "soft", rng=seed).demos
    frame = pd.DataFrame({"firm": demos.trajectory, "year": demos.step, "serves": demos.action})
    frame["demand"] = demos.state // 2 + 1
    frame["active"] = demos.state % 2
    frame["coin"] = np.random.default_rng([seed, 1]).integers(2, size=count)[demos.trajectory]
    columns = {"id": "firm", "time": "year", "choice": "serves", "discount": 0.95}

    def panel(*state):
        return cb.from_panel(frame, **columns, state=dict.fromkeys(state), features=profit)

    if not coin:
        return judged(panel("demand", "active"), world, truth, seed, ["forecasts"])[1]
    smaller, larger = (
        cb.fit(panel(*state), "causal-maxent", restarts=0)
        for state in (["demand", "active"], ["coin", "demand", "active"])
    )
    table = larger.table()
    found = {"weights": holds(table.low, table.high, [*truth, 0])}
    return found | {TEST: [cb.likelihood_ratio(smaller, larger).p_value < 0.05]}


ROWS = {
    "8 weights of ±0.1, 10 × 10": Row(partial(choices, alternating(8, 0.1), 10, 10), quick=True),
    "one weight of 1 among ten, 10 × 10": Row(partial(choices, (1, *[0] * 9), 10, 10)),
    "2 weights of ±0.5, 2 × 10": Row(partial(choices, alternating(2, 0.5), 2, 10), quick=True),
    "5 weights of ±0.45, 2 × 10": Row(partial(choices, alternating(5, 0.45), 2, 10)),
    "8 weights of ±1, 5 × 10": Row(partial(choices, alternating(8, 1), 5, 10)),
    "3 weights of ±2, 5 × 10": Row(partial(choices, alternating(3, 2), 5, 10)),
    "3 weights of ±0.05, 100 × 20": Row(partial(choices, alternating(3, 0.05), 100, 20)),
    "3 weights of ±1, 100 × 20": Row(partial(choices, alternating(3, 1), 100, 20)),
    "people differ, 4 × 50": Row(partial(choices, (0.8, 0), 4, 50, spread=0.25)),
    "people differ, 8 × 50": Row(partial(choices, (0.8, 0), 8, 50, spread=0.25), quick=True),
    "people differ widely, 8 × 50": Row(partial(choices, (0.8, 0), 8, 50, spread=0.5)),
    "people differ a little, 40 × 50": Row(partial(choices, (0.8, 0), 40, 50, spread=0.15)),
    "people differ widely, 30 × 60": Row(
        partial(choices, (0.8, 0), 30, 60, spread=0.5), quick=True
    ),
    "people differ, two restrictions, 8 × 50": Row(partial(two_restrictions, 8)),
    "people differ, two restrictions, 60 × 50": Row(partial(two_restrictions, 60)),
    "clusters, 10 drivers of 20 trips": Row(partial(drivers, 10, 20)),
    "clusters, 50 drivers of 8 trips": Row(partial(drivers, 50, 8)),
    "`boltzmann`, 3 weights of ±0.2, 4 × 10": Row(
        partial(choices, alternating(3, 0.2), 4, 10, method="boltzmann")
    ),
    "`boltzmann`, 3 weights of ±1, 50 × 20": Row(
        partial(choices, alternating(3, 1), 50, 20, method="boltzmann")
    ),
    "`maxent`, 5 × 20": Row(partial(paths, 5)),
    "`maxent`, 100 × 20": Row(partial(paths, 100)),
    "`bradley-terry`, 4 weights of ±0.1, 30 pairs": Row(
        partial(judgements, alternating(4, 0.1), 30), quick=True
    ),
    "`bradley-terry`, 4 weights of ±1, 300 pairs": Row(partial(judgements, alternating(4, 1), 300)),
    "`fit_discount`, 8 × 30": Row(partial(discount, (1, -1), 8, 30)),
    "`fit_discount`, 100 × 30": Row(partial(discount, (1, -1), 100, 30)),
    "`fit_discount`, people differ, 40 × 30": Row(partial(discount, (1, 0), 40, 30, spread=0.4)),
    "two types, 20 × 30": Row(partial(two_types, 20, 30)),
    "two types, 100 × 30": Row(partial(two_types, 100, 30)),
    "two types in a steady state, 3,000 × 5": Row(partial(steady_fleet, 3000)),
    "two types whose people differ, 60 × 30": Row(partial(two_types, 60, 30, spread=0.3)),
    "buses, 37 × 116": Row(partial(applied, buses)),
    "a road closure, 200 trips": Row(partial(applied, roads)),
    "trips with gaps, 200": Row(with_gaps),
    "estimated from a log, 50 × 40": Row(partial(logged, 50, 40)),
    "estimated from a log, 1,000 × 40": Row(partial(logged, 1000, 40)),
    "estimated from a log, 1 × 2,000": Row(partial(logged, 1, 2000, kinds=["forecasts"])),
    "estimated from a log, 200 × 10": Row(partial(logged, 200, 10, kinds=[]), quick=True),
    "estimated from a log, a changed weight, 50 × 40": Row(partial(logged_change, 50, 40)),
    "estimated from a log, `maxent`, 50 × 40": Row(partial(logged_paths, 50, 40)),
    "estimated from a log, 30 states, 50 × 40": Row(partial(logged, 50, 40, size=30)),
    "estimated from a log, 30 states, a changed weight, 50 × 40": Row(
        partial(logged_change, 50, 40, size=30)
    ),
    "estimated from a log, 100 states, 50 × 40": Row(partial(logged, 50, 40, size=100)),
    "estimated from a log, 100 states, `maxent`, 50 × 40": Row(
        partial(logged_paths, 50, 40, size=100)
    ),
    "estimated from a panel, 300 firms": Row(partial(firms, 300)),
    "estimated from a panel, 3,000 firms": Row(partial(firms, 3000)),
    "estimated, the choice moves demand by 0.5, 300 firms": Row(partial(firms, 300, boost=0.5)),
    "estimated, the choice moves demand by 0.5, 3,000 firms": Row(partial(firms, 3000, boost=0.5)),
    "estimated, the choice moves demand by 0.1, 300 firms": Row(partial(firms, 300, boost=0.1)),
    "estimated, the choice moves demand by 0.1, 3,000 firms": Row(partial(firms, 3000, boost=0.1)),
    "estimated, a noise covariate, 1,000 firms": Row(partial(firms, 1000, coin=True)),
}


def shares(samples):
    """Each kind's mean over the samples that have it, and the coverage of the worst weight."""
    kinds = dict.fromkeys(kind for sample in samples for kind in sample)
    each = {k: np.mean([s[k] for s in samples if k in s], axis=0) for k in kinds}
    found = {kind: own.mean() for kind, own in each.items()}
    return found | ({WORST: each["weights"].min()} if "weights" in each else {})


def line(name, found):
    others = [f"{k} {found[k]:.0%}" for k in found if k not in COLUMNS]
    cells = [f"{found[kind]:.0%}" if kind in found else "" for kind in COLUMNS]
    return "| " + " | ".join([name, *cells, ", ".join(others)]) + " |"


if __name__ == "__main__":
    seeds = range(1, 1 + (int(sys.argv[1]) if sys.argv[1:] else 200))
    print("| " + " | ".join(["Sample", *map(str.capitalize, COLUMNS), "Other"]) + " |")
    print("|---" * (len(COLUMNS) + 2) + "|")
    with ProcessPoolExecutor() as pool:
        for name, row in ROWS.items():
            if all(word in name for word in sys.argv[2:]):
                print(line(name, shares(list(pool.map(row.sample, seeds)))), flush=True)
