"""What must not change an answer: each change of a problem, crossed with each kind of result.

A new builder or option is a row of CHANGES, and a new method or result a row of ANSWERS. Where a
change rightly matters, MATTERS says why.
"""

import pickle
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache, partial

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from oracles import dense

import cvxbirl as cb
from cvxbirl.studies.report import normalised_weights

STATES, ACTIONS, ENDS = 8, 4, [6, 7]  # no state offers the last action
WEIGHTS = np.array([1.2, 0.8, 0.5])  # positive, as the simplex of `mwal` asks
NAMES = ["cost", "gain", "risk"]
LONGEST = 6  # decisions in an episode


@cache
def original(name):
    """Every move leads to a later state, so that a long horizon never binds."""
    if name == "estimated":
        given = original("plenty")
        log = cb.estimate(given.demos, 0.9, ENDS, range(STATES), range(ACTIONS), "closed")
        return given.replace(mdp=log.mdp.replace(initial=given.mdp.initial))
    if name == "clustered":
        given = original("plenty")
        drivers = (np.arange(len(given.demos)) // 4).astype(str).astype(object)
        return given.replace(demos=given.demos.replace(clusters=drivers))
    if name == "gaps":
        given = original("trips")
        demos = given.demos
        return given.replace(demos=demos.replace(step=demos.step + (demos.step > 0)))
    if name == "panel":
        return panel()
    rng, has_goals = np.random.default_rng(5), name == "trips"
    moves = np.zeros((STATES, ACTIONS, STATES))
    for state, action in np.ndindex(6, 3):
        if has_goals:
            moves[state, action, min(state + 1 + action, 7)] = 1
        else:
            later = np.minimum(state + 1 + np.array([0, action, 3]), 7)
            np.add.at(moves[state, action], later, rng.dirichlet([6, 3, 1]))
    mdp = cb.MDP(moves, 1 if has_goals else 0.9, np.eye(STATES)[:2].mean(axis=0), ENDS)
    features = rng.uniform(0, 2, (STATES, ACTIONS, 3)) * [-1, 1, -1]
    world = cb.Problem(mdp, None, features, NAMES, reward=features @ WEIGHTS)
    count = 5 if name == "thin" else 150
    demos = cb.worlds.demonstrate(world, count, LONGEST, "soft", rng=1).demos
    walks = list(
        map(steps_of, np.split(np.arange(len(demos.state)), demos.firsts[1:]), [demos] * count)
    )
    returns = [
        sum(world.reward[s, a] * mdp.discount**t for t, (s, a) in enumerate(walk[:-1]))
        for walk in walks
    ]
    judged = [
        (walks[i], walks[j]) if returns[i] - returns[j] > rng.logistic() else (walks[j], walks[i])
        for i, j in rng.integers(count, size=(count, 2))
    ]
    return world.replace(demos=demos, preferences=judged)


def panel():
    """Demand has a law of its own, and the last choice is certain. Two types set out apart."""
    rng = np.random.default_rng(5)
    eager = rng.random(300) < 0.5
    demand, active = rng.integers(4, size=300), 1 * (rng.random(300) < 0.1 + 0.8 * eager)
    years = []
    for year in range(LONGEST):
        choice = 1 * (rng.logistic(size=300) < 3 * eager - 3 + 0.6 * demand + active)
        columns = {"demand": demand, "active": active, "choice": choice}
        years.append(pd.DataFrame({"firm": range(300), "year": year, **columns}))
        demand, active = (demand + rng.integers(-1, 2, size=300)).clip(0, 3), choice

    def features(cells, choice):
        terms = {"cost": -1, "gain": cells["demand"], "risk": cells["active"] - 1}
        return terms if choice == "1" else {}

    state, laws = {"demand": None, "active": None}, {"demand": ["demand"]}
    names = {"id": "firm", "time": "year", "choice": "choice", "discount": 0.9}
    return cb.from_panel(pd.concat(years), **names, state=state, laws=laws, features=features)


def steps_of(rows, demos):
    return [*zip(demos.state[rows], demos.action[rows]), (demos.next_state[rows[-1]], None)]


@dataclass
class Case:
    """A problem, and how to read its answers in the original's terms."""

    problem: cb.Problem
    units: np.ndarray = field(default_factory=lambda: np.ones(3))  # of the features
    actions: np.ndarray = field(default_factory=lambda: np.arange(ACTIONS))  # the new indices
    states: np.ndarray = field(default_factory=lambda: np.arange(STATES))  # likewise
    stored: object = lambda result, load: result  # what becomes of a result before it is read


def tables(problem):
    return dense(problem.mdp), problem.features.given.toarray().reshape(*problem.mdp.shape, 3)


def renumbered(problem, folder):
    rng, mdp, (moves, features) = np.random.default_rng(0), problem.mdp, tables(problem)
    states, actions = rng.permutation(STATES), np.array([2, 0, 3, 1])
    old = np.ix_(np.argsort(states), np.argsort(actions))

    def moved(log):
        goals = np.where(log.goals < 0, -1, states[log.goals])
        columns = {"state": states[log.state], "next_state": states[log.next_state]}
        return log.replace(action=actions[log.action], goals=goals, **columns)

    order = np.argsort(states)
    mdp = cb.MDP(moves[old][..., order], mdp.discount, mdp.initial[order], states[ENDS])
    data = {"demos": moved(problem.demos), "preferences": problem.preferences.map(moved)}
    changed = problem.replace(
        mdp=mdp, features=features[old], feature_names=NAMES, reward=problem.reward[old], **data
    )
    return Case(changed, actions=actions, states=states)


def counted(problem, folder):
    """Equal trajectories of one cluster become one, with their number as its weight."""
    demos, kinds = problem.demos, {}
    for number, rows in enumerate(np.split(np.arange(len(demos.state)), demos.firsts[1:])):
        cluster = None if demos.clusters is None else demos.clusters[number]
        kinds.setdefault((cluster, *steps_of(rows, demos)), []).append(number)
    once = demos.select([numbers[0] for numbers in kinds.values()])
    counts = np.array([len(numbers) for numbers in kinds.values()], float)
    return Case(problem.replace(demos=once.replace(weights=counts)))


def rescaled(problem, folder):
    units = np.array([1e3, 1, 1e-3])
    return Case(problem.replace(features=tables(problem)[1] * units, feature_names=NAMES), units)


def saved(problem, folder):
    def stored(result, load):
        (folder / "result").mkdir(exist_ok=True)
        result.save(folder / "result")
        return load(folder / "result")

    cb.save(problem, folder / "problem")
    return Case(cb.load(folder / "problem"), stored=stored)


def pickled(problem, folder):
    return Case(problem, stored=lambda result, load: pickle.loads(pickle.dumps(result)))


def with_costly_action(price, problem, folder):
    moves, features = tables(problem)
    moves[1, 3, 4], features[1, 3] = 1, [-price, 1, -1]
    mdp = problem.mdp.replace(transitions=moves)
    reward = features @ WEIGHTS
    return Case(problem.replace(mdp=mdp, features=features, feature_names=NAMES, reward=reward))


CHANGES = {
    "a horizon that never binds": lambda problem, _: Case(problem.with_horizon(LONGEST + 3)),
    "a history that no feature reads": lambda problem, _: Case(problem.with_history(1)),
    "a stack of one group": lambda problem, _: Case(cb.stack({"all": problem})),
    "renumbering": renumbered,
    "counts for copies": counted,
    "rescaling a feature": rescaled,
    "saving and loading": saved,
    "pickling": pickled,
    "an unused action that costs 9999": partial(with_costly_action, 9999),
    "an unused action that costs a million": partial(with_costly_action, 1e6),
}


def of_fit(method, case):
    fit = case.stored(cb.fit(case.problem, method), cb.load_fit)
    table = fit.table().mul(case.units, axis=0)
    flags = [fit.degenerate, fit.scale_known, len(fit.undetermined), fit.prior == "Flat()"]
    return {"weights": table.weight, "intervals": table[["low", "high"]], "flags": flags}


def of_forecast(method, case):
    fit, problem = case.stored(cb.fit(case.problem, method), cb.load_fit), case.problem
    forecast = fit.forecast(problem)
    figures = {"welfare": forecast.welfare, "flows": forecast.flows.sum(axis=0)[case.actions]}
    figures["score"] = np.exp(fit.score(problem))
    figures["in its own model"] = [fit.forecast().welfare, np.exp(fit.score(problem.demos))]
    figures["doubts"] = [forecast.determined, forecast.welfare_determined]
    if fit.covariance is not None:
        figures["interval"] = fit.interval(lambda w: fit.forecast(problem, weights=w).welfare)
    return figures


def of_apprentice(case):
    """Many policies are equally near the expert, so only what they share is compared."""
    fit = case.stored(cb.fit(case.problem, "apprenticeship"), cb.load_fit)
    return {"totals": case.problem.features.totals(fit.forecast().flows) / case.units}


def of_effect(case):
    fit = case.stored(cb.fit(case.problem, "causal-maxent"), cb.load_fit)
    effect = fit.effect(scale={"cost": 2})
    return {"welfare": effect.welfare, "interval": effect.welfare_interval}


def of_stranded(case):
    """One of the two starts is closed."""
    fit = case.stored(cb.fit(case.problem, "causal-maxent"), cb.load_fit)
    demos = case.problem.demos
    closed = case.problem.mdp.without([demos.state[0]])
    forecast = fit.forecast(closed, stranded="drop")
    return {"dropped": sum(forecast.stranded.values()), "trips": forecast.demand.counts.sum()}


def of_draws(method, case):
    draws = cb.sample_posterior(case.problem, method, 200, 1, workers=1)
    draws = case.stored(draws, cb.load_draws)
    table, forecast = draws.table(), draws.thin(20).forecast()
    return {
        "means": table["mean"] * case.units,
        "spreads": table["sd"] * case.units,
        "score": draws.thin(20).score(case.problem.demos),
        "doubts": [forecast.determined, forecast.welfare_determined],
    }


def of_mixture(method, case):
    mixture = cb.fit_mixture(case.problem, 2, method, shared=NAMES[1:], starts=2)
    mixture = case.stored(mixture, cb.load_mixture)
    mean = mixture.shares @ [fit.weights for fit in mixture.fits]
    return {
        "mean weights": mean * case.units,
        "bic": mixture.bic,
        "score": mixture.score(case.problem.demos),
        "welfare": mixture.forecast().welfare,
        "flows": mixture.forecast().flows.sum(axis=0)[case.actions],
    }


def of_types_by_start(case):
    mixture = cb.fit_mixture(case.problem, 2, shared=NAMES[1:], starts=2)
    mixture = case.stored(mixture, cb.load_mixture)
    assert mixture.shares_by_start
    order = np.argsort([fit.weights[0] for fit in mixture.fits])
    return {"shares": mixture.shares[order], "errors": mixture.share_errors[order]}


def of_discount(case):
    fit = case.stored(cb.fit_discount(case.problem), cb.load_fit)
    return {
        "weights": fit.weights * case.units,
        "discounts": [fit.discount, *fit.discount_interval],
        "welfare": fit.forecast().welfare,
    }


def of_test(case):
    priors = cb.priors.Flat() * cb.priors.Fixed({"risk": 0}), cb.priors.Flat()
    fits = (cb.fit(case.problem, "causal-maxent", prior=prior) for prior in priors)
    test = cb.likelihood_ratio(*(case.stored(fit, cb.load_fit) for fit in fits))
    return {"statistic": test.statistic, "p": np.log(test.p_value)}


def of_comparison(case):
    methods = ["causal-maxent", "max-margin"]
    whole = cb.compare(case.problem, methods, transfer=case.problem)
    table = whole.loc[methods]
    # The report divides by the reward's size, a mean over pairs, so only proportions must hold.
    shown = np.array(normalised_weights(case.problem, whole._comparison.fits[methods[0]]))
    shown *= case.units
    return {
        "the report's weights and errors": shown / shown[0, 0],
        "the report's leaders": np.isin(methods, whole._comparison.leaders) * 1.0,
        "scores": table[["log_likelihood", "agreement"]],
        "regret": table[["regret", "value_difference", "transfer_regret"]],
    }


def best_policy(problem):
    return cb.plan(problem.mdp, problem.reward).policy


def box(case):
    """It fixes the scale, and says that a cost is one."""
    bounds = cb.priors.Box([0.1, -2, -2] / case.units, 2 / case.units)
    return bounds * cb.priors.Fixed({"gain": WEIGHTS[1]})


def of_reward_set(case):
    problem = case.problem
    exact = cb.RewardSet(problem.mdp, best_policy(problem), problem.features, box(case))
    return {"ranges": np.asarray(exact.ranges()) * case.units[:, None]}


def of_near_set(case):
    near = cb.RewardSet.near(case.problem, 1.0, box(case))
    return {"ranges": np.asarray(near.ranges()) * case.units[:, None], "least": near.least_slack}


def of_safest_policy(case):
    near = cb.RewardSet.near(case.problem, 1.0, box(case))
    return {"regret": near.worst_regret(near.safest_policy())}


def of_robust_policy(case):
    draws = np.random.default_rng(0).uniform(0.2, 2, (20, 3)) * WEIGHTS / case.units
    rewards = np.array([case.problem.features.reward(weights) for weights in draws])
    return {"cvar": cb.robust_policy(case.problem.mdp, rewards, 0.8).cvar}


def of_certificate(case):
    mdp, reward = case.problem.mdp, case.problem.reward
    first = np.where(mdp.ends, 0, case.actions[0])
    best, plain = (cb.certify(mdp, reward, policy) for policy in (best_policy(case.problem), first))
    found = cb.certify(mdp, reward)
    within = cb.certify(mdp, reward, first, within=cb.Intervals.around(mdp, 0))
    return {
        "verdicts": [best.verdict == found.verdict == "optimal", plain.verdict == "suboptimal"],
        "regret": [plain.regret_upper, within.regret_upper],
        "value lost": found.value_lower - plain.value_upper,
    }


def of_reach(case):
    chances = {}
    for minimise in (False, True):
        asked = cb.reach(case.problem.mdp, case.states[ENDS[0]], minimise=minimise)
        chances[f"minimise={minimise}"] = asked.mdp.start @ cb.plan(asked.mdp, asked.reward).values
    return chances


def of_own_program(case):
    mdp, reward = case.problem.mdp, case.problem.reward
    flows = cp.Variable(mdp.shape)
    earned = cp.Maximize(cp.sum(cp.multiply(reward, flows)))
    cp.Problem(earned, cb.occupancy_region(mdp, flows)).solve(cp.HIGHS)
    first = np.where(mdp.ends, 0, case.actions[0])
    return {
        "optimal value": cb.optimal_value(mdp, reward).value,
        "value of the flows": cb.policy_value(mdp, cb.policy_of(mdp, flows), reward).value,
        "value of the first action": cb.policy_value(mdp, first, reward).value,
    }


METHODS = [name for name in cb.methods.METHODS if name != "ng-russell-lp"]  # that needs a policy
PROBABILITIES = ["causal-maxent", "boltzmann", "maxent"]
ANSWERS = {
    **{f"fit {method}": partial(of_fit, method) for method in METHODS},
    **{f"forecast {method}": partial(of_forecast, method) for method in cb.methods.DEFAULT},
    **{f"draws {method}": partial(of_draws, method) for method in PROBABILITIES[::2]},
    **{f"mixture {method}": partial(of_mixture, method) for method in PROBABILITIES[::2]},
    "forecast mmp": partial(of_forecast, "mmp"),
    "feature expectations of apprenticeship": of_apprentice,
    "effect": of_effect,
    "stranded trips": of_stranded,
    "types by start": of_types_by_start,
    "discount": of_discount,
    "likelihood ratio": of_test,
    "comparison": of_comparison,
    "reward set": of_reward_set,
    "near reward set": of_near_set,
    "safest policy of a near reward set": of_safest_policy,
    "robust policy": of_robust_policy,
    "certificate": of_certificate,
    "reach": of_reach,
    "own program": of_own_program,
}
ROWS = [
    ("clustered", "fit causal-maxent"),
    ("clustered", "likelihood ratio"),
    ("gaps", "fit causal-maxent"),
    ("panel", "fit causal-maxent"),
    ("panel", "types by start"),
    ("estimated", "fit causal-maxent"),
    ("estimated", "fit maxent"),
    ("estimated", "likelihood ratio"),
    ("estimated", "effect"),
    *(("plenty", answer) for answer in ANSWERS if answer != "types by start"),
    *((problem, "fit mmp") for problem in ("thin", "trips")),
    *((problem, "feature expectations of apprenticeship") for problem in ("thin", "trips")),
    *(("thin", f"fit {method}") for method in cb.methods.DEFAULT),
    *(("trips", f"{kind} {m}") for kind in ("fit", "forecast") for m in cb.methods.DEFAULT),
]
BUILDERS = "a h*"  # a horizon or a history
SPLIT_COUNTS = "the builder splits a state's counts among its copies, and this reads their shares"
# For a change, and a problem with an answer: why the first may move the second.
MATTERS = {
    (BUILDERS, "* ng-russell"): SPLIT_COUNTS,
    (BUILDERS, "* max-margin"): SPLIT_COUNTS,
    (BUILDERS, "* mwal"): SPLIT_COUNTS,
    (BUILDERS, "* feature expectations of apprenticeship"): SPLIT_COUNTS,
    (BUILDERS, "* policy-matching"): SPLIT_COUNTS,
    (BUILDERS, "* near reward set"): SPLIT_COUNTS,
    (
        "a history*",
        "thin *",
    ): "the prior's norm is a mean over states, of which some have more copies",
    ("a horizon*", "plenty reward set"): "the policy must be optimal in the last steps' states too",
    ("rescaling*", "* mwal"): "the simplex adds weights up, so it is in the features' own units",
    (
        BUILDERS,
        "* mmp",
    ): "the same pair at another step, or after another, is off the trajectory",
    ("rescaling*", "* mmp"): "its penalty is on the weights, as published",
    ("rescaling*", "* ng-russell-paper"): "it too has the simplex for its prior",
    ("an unused*", "* reach"): "a chance takes no account of costs, so the action may be used",
    ("renumbering", "estimated *"): "it builds a new model, which counts as given",
    ("an unused*", "estimated *"): "likewise",
    ("counts*", "* comparison"): "the same seed holds out other copies",
}
# These may move an answer only a little: by at most a twentieth of its largest entry, or of 1.
MATTERS_A_LITTLE = {
    ("an unused*", "* ng-russell"): "the norm counts one more pair, at the features' medians",
    ("an unused*", "* max-margin"): "likewise",
    ("an unused*", "thin *"): "likewise, which can move `Auto`'s strengths by a step of their grid",
    ("an unused*", "* comparison"): "a random action, in the calibration, may be the new one",
    ("a history*", "* mixture maxent"): "its rare type gets a norm, which is a mean over states",
    ("*", "* draws *"): "the sampler's own noise",
}

# These changes are written for the usual model, which has four actions and always ends.
UNSUITED = [("renumbering", "panel *"), ("an unused*", "panel *"), ("a horizon*", "panel *")]


def listed(table, change, row):
    return any(fnmatch(change, changes) and fnmatch(row, rows) for changes, rows in table)


def size_of(figure):
    return np.nanmax(np.abs(np.append(figure, 1)))


@cache
def expected(problem, answer):
    return ANSWERS[answer](Case(original(problem)))


CROSSED = [
    (problem, answer, change)
    for problem, answer in ROWS
    for change in CHANGES
    if not listed(UNSUITED, change, f"{problem} {answer}")
]


@pytest.mark.parametrize(("problem", "answer", "change"), CROSSED)
def test_a_change_that_means_nothing_changes_no_answer(problem, answer, change, tmp_path):
    found = ANSWERS[answer](CHANGES[change](original(problem), tmp_path))
    if listed(MATTERS, change, f"{problem} {answer}"):
        figures = expected(problem, answer)
        assert all(np.array_equal(np.isfinite(found[k]), np.isfinite(figures[k])) for k in figures)
        return
    tolerance = 0.05 if listed(MATTERS_A_LITTLE, change, f"{problem} {answer}") else 2e-3
    differing = {
        name: (
            np.asarray(found[name], float).round(3).tolist(),
            np.asarray(figure, float).round(3).tolist(),
        )
        for name, figure in expected(problem, answer).items()
        if not np.allclose(found[name], figure, 0, tolerance * size_of(figure), equal_nan=True)
    }
    assert not differing, differing
