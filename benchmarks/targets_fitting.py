"""The cost of the fits that are made of many fits. Each function measures one draw, from `rng`."""

from time import process_time

import numpy as np
import shapes

import cvxbirl as cb
from cvxbirl.planning.long_run import long_run as long_run_shares

COMPILED = 2000  # states: enough for the compiled planner


def _seconds(call, *arguments):
    begin = process_time()
    result = call(*arguments)
    return process_time() - begin, result


def _problem(shape, states, expert, rng):
    return cb.worlds.demonstrate(shapes.world(shape, states, rng=rng), 200, 50, expert, rng=rng)


def discount(method="boltzmann", expert="optimal", states=1331, shape="3-D grid", *, rng):
    """`fit_discount` beside one fit. Each has a model of its own, and neither outlives its turn."""
    cb.fit_discount(_problem("tree", min(states, COMPILED), "soft", 0), method)
    single = _seconds(cb.fit, _problem(shape, states, expert, rng), method)[0]
    seconds, fit = _seconds(cb.fit_discount, _problem(shape, states, expert, rng), method)
    low, high = fit.discount_interval
    return {
        "seconds": seconds,
        "seconds, one fit": single,
        "ratio": seconds / single,
        "discount": fit.discount,
        "length of its interval": high - low,
    }


def long_run(states=16_000, shape="3-D grid", *, rng):
    """The long-run shares of an optimal agent, who has several wells, beside a soft fit."""
    cb.fit(_problem(shape, COMPILED, "soft", 0), "causal-maxent")
    problem = _problem(shape, states, "soft", rng)
    single, _ = _seconds(cb.fit, problem, "causal-maxent")
    mdp = problem.mdp
    policy = np.eye(mdp.n_actions)[cb.plan(mdp, problem.reward).policy]
    seconds, _ = _seconds(long_run_shares, mdp, policy, mdp.start)
    return {"seconds": seconds, "seconds, one fit": single, "ratio": seconds / single}
