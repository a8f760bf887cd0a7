"""Every public function and command, at two sizes: python benchmarks/cliffs.py [NAME ...]

A cell is the CPU seconds at 1,000 states and at 10,000, and their ratio, on one of `shapes`. The
inputs are made beforehand. A NAME is a pattern, such as "fit *", that picks the rows to run.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import process_time

import cvxpy as cp
import numpy as np
import pandas as pd
import shapes

import cvxbirl as cb

SIZES = 1000, 10_000
FOLDER = tempfile.TemporaryDirectory()
BOX = cb.priors.Box(-1, 1)


class Inputs:
    """What the functions take, each made when first asked for."""

    def __init__(self, shape, states, rng):
        self.world = shapes.world(shape, states, rng=rng)
        self.mdp, self.reward = self.world.mdp, self.world.reward
        self.problem = cb.worlds.demonstrate(self.world, 200, 50, "soft", rng=rng)
        self.flawless = cb.worlds.demonstrate(self.world, 200, 50, "optimal", rng=rng)
        self.policy = cb.plan(self.mdp, self.reward).policy
        self.home = Path(tempfile.mkdtemp(dir=FOLDER.name))

    def new(self, name):
        return Path(tempfile.mkdtemp(dir=self.home)) / name

    def saved(self, result, name):
        result.save(path := self.new(name))
        return path

    def written(self, frame):
        frame.to_csv(path := self.new("table.csv"), index=False)
        return path

    @cached_property
    def folder(self):
        cb.save(self.problem, self.home / "problem")
        return self.home / "problem"

    @cached_property
    def known(self):
        """The folder of a problem with a policy, in place of demonstrations."""
        cb.save(self.world.replace(policy=self.policy), self.home / "known")
        return self.home / "known"

    @cached_property
    def study(self):
        path = self.new("study.toml")
        path.write_text(
            f"folders = [{{ name = '{self.folder}' }}]\n"
            "methods = ['causal-maxent']\ntrajectories = 100\nseeds = 2\n"
        )
        return path

    @cached_property
    def fit(self):
        return cb.fit(self.problem, "causal-maxent")

    @cached_property
    def draws(self):
        return cb.sample_posterior(self.problem, "causal-maxent", 100, 1)

    @cached_property
    def comparison(self):
        return cb.compare(self.problem, ["causal-maxent", "boltzmann"])

    @cached_property
    def rewards(self):
        weights = np.random.default_rng(0).normal(self.fit.weights, 0.3, (400, shapes.WEIGHTS))
        return np.array([self.world.features.reward(each) for each in weights])

    @cached_property
    def log(self):
        """Five decisions for each state."""
        return cb.worlds.demonstrate(self.world, self.mdp.n_states // 10, 50, "soft").demos

    @cached_property
    def panel(self):
        log = self.log
        frame = pd.DataFrame({"id": log.trajectory, "time": log.step, "choice": log.action})
        frame["x"], frame["y"] = np.divmod(log.state, 10)
        return frame

    @cached_property
    def network(self):
        """The links and the trips, if each move that the log has seen is a link."""
        log = self.log
        moves = pd.DataFrame({"trip": log.trajectory, "step": log.step, "from": log.state})
        moves["to"] = moves.groupby("trip")["from"].shift(-1)
        moves = moves.dropna().astype(int)
        moves["link"] = moves.groupby(["from", "to"]).ngroup()
        links = moves[["link", "from", "to"]].drop_duplicates()
        return links.assign(length=1 + links.link % 5), moves[["trip", "step", "link"]]

    @cached_property
    def mixture(self):
        return cb.fit_mixture(self.problem, 2, starts=1)

    @cached_property
    def estimated(self):
        """A fit whose model is estimated from the log."""
        labels = {"states": range(self.mdp.n_states), "actions": range(self.mdp.n_actions)}
        problem = cb.estimate(self.log, 0.95, unseen="open", **labels)
        return cb.fit(problem.replace(features=self.world.features.given), "causal-maxent")

    def exact_set(self):
        return cb.RewardSet(self.mdp, self.policy, self.world.features, BOX)


def command(*words):
    """It raises unless the command ends well or refutes a claim."""
    arguments = [sys.executable, "-m", "cvxbirl", *map(str, words)]
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode > 1:
        raise cb.CvxbirlError(done.stderr)


def a_panel(x):
    columns = {"id": "id", "time": "time", "choice": "choice", "state": dict.fromkeys("xy")}
    return partial(cb.from_panel, x.panel, **columns, discount=0.95, unseen="open")


def panel_command(x):
    options = (
        "--id id --time time --choice choice --state x --state y --discount 0.95 --unseen open"
    )
    return partial(command, "panel", x.written(x.panel), *options.split(), "--out", x.new("panel"))


def preferences(x):
    walks = list(x.problem.demos)
    reward = np.broadcast_to(x.reward.reshape(x.mdp.n_states, -1), x.mdp.shape)
    returns = [reward[tuple(walk.T)] @ 0.95 ** np.arange(len(walk)) for walk in walks]
    first = np.diff(returns) < np.random.default_rng(0).logistic(size=len(walks) - 1)
    pairs = [pair if wins else pair[::-1] for wins, pair in zip(first, pairwise(walks))]
    return partial(cb.fit, x.world.replace(preferences=pairs), "bradley-terry")


def a_test(x):
    held = cb.priors.Fixed({x.world.feature_names[0]: 0})
    priors = cb.priors.Flat() * held, cb.priors.Flat()
    fits = [cb.fit(x.problem, "causal-maxent", prior=prior) for prior in priors]
    return partial(cb.likelihood_ratio, *fits)


def a_program(x, build):
    """The time to state and compile it. Solving it is the solver's."""
    weights = cp.Variable(shapes.WEIGHTS)
    flows = cp.Variable(x.mdp.shape)
    return lambda: build(x.world.features.reward(weights), flows).get_problem_data(cp.CLARABEL)


def welfare(result):
    return lambda w: result.forecast(weights=w).welfare


def stored(x, result, load):
    return lambda: load(x.saved(result, "result.json"))


def scattered(count):
    return np.random.default_rng(0).random((count, 2))


def drawn(plot, *arguments):
    return lambda: np.ravel(plot(*arguments))[0].figure.canvas.draw()


# From the inputs, each makes the call to be timed.
WORK = {
    "MDP": lambda x: partial(cb.MDP, x.mdp.transitions, 0.95),
    "with_horizon": lambda x: partial(x.problem.with_horizon, 50),
    "with_history": lambda x: partial(x.problem.with_history, 1),
    "stack": lambda x: partial(cb.stack, dict.fromkeys("abcd", x.problem)),
    "reach": lambda x: partial(cb.reach, x.mdp, [0]),
    "estimate": lambda x: partial(cb.estimate, x.log, 0.95, unseen="open"),
    "from_panel": a_panel,
    "from_network": lambda x: partial(cb.from_network, *x.network),
    "save": lambda x: partial(cb.save, x.problem, x.new("problem")),
    "load": lambda x: partial(cb.load, x.folder),
    "plan": lambda x: partial(cb.plan, x.mdp, x.reward),
    "evaluate": lambda x: partial(cb.evaluate, x.mdp, x.reward, x.policy),
    "occupancy": lambda x: partial(cb.occupancy, x.mdp, x.policy),
    "sample": lambda x: partial(cb.sample, x.mdp, x.policy, 200, 50),
    "demonstrate": lambda x: partial(cb.worlds.demonstrate, x.world, 200, 50, "soft"),
    "certify": lambda x: partial(cb.certify, x.mdp, x.reward, x.policy),
    "certify with no policy": lambda x: partial(cb.certify, x.mdp, x.reward),
    "certify within": lambda x: partial(
        cb.certify, x.mdp, x.reward, x.policy, within=cb.Intervals.around(x.mdp, 0.001)
    ),
    "verify": lambda x: partial(cb.verify, x.saved(cb.certify(x.mdp, x.reward), "proof.json")),
    "RewardSet ranges": lambda x: lambda: x.exact_set().ranges(),
    "RewardSet relative_ranges": lambda x: lambda: x.exact_set().relative_ranges(),
    "RewardSet widest_margin": lambda x: lambda: x.exact_set().widest_margin(),
    "RewardSet nearest": lambda x: lambda: x.exact_set().nearest(np.ones(shapes.WEIGHTS)),
    "RewardSet worst_regret": lambda x: lambda: x.exact_set().worst_regret(x.mdp.uniform_policy),
    "RewardSet near ranges": lambda x: lambda: cb.RewardSet.near(x.problem, 1, BOX).ranges(),
    "optimality_region": lambda x: a_program(
        x, lambda r, _: cp.Problem(cp.Minimize(0), cb.optimality_region(x.mdp, x.policy, r))
    ),
    "optimal_value": lambda x: a_program(
        x,
        lambda r, _: cp.Problem(
            cp.Minimize(cb.optimal_value(x.mdp, r) - cb.policy_value(x.mdp, x.policy, r))
        ),
    ),
    "occupancy_region": lambda x: a_program(
        x, lambda _, flows: cp.Problem(cp.Minimize(0), cb.occupancy_region(x.mdp, flows))
    ),
    "robust_policy": lambda x: partial(cb.robust_policy, x.mdp, x.rewards),
    **{
        f"fit {method}": lambda x, method=method: partial(cb.fit, x.problem, method)
        for method in cb.methods.METHODS
        if method != "ng-russell-lp" and "bradley-terry" not in method
    },
    "fit bradley-terry": preferences,
    "fit_discount": lambda x: partial(cb.fit_discount, x.problem),
    "fit_discount boltzmann": lambda x: partial(cb.fit_discount, x.flawless, "boltzmann"),
    "fit_mixture": lambda x: partial(cb.fit_mixture, x.problem, 2),
    "likelihood_ratio": a_test,
    "Fit save and load": lambda x: stored(x, x.fit, cb.load_fit),
    "Fit score": lambda x: partial(x.fit.score, x.problem),
    "Fit forecast": lambda x: partial(lambda fit: fit.forecast().table(stationary=True), x.fit),
    "Fit interval": lambda x: partial(x.fit.interval, welfare(x.fit)),
    "Fit effect": lambda x: partial(
        lambda fit: fit.effect(scale={fit.feature_names[0]: 0.5}).table(), x.fit
    ),
    "Fit effect by state": lambda x: x.fit.effect().by_state,
    "Fit interval, estimated": lambda x: partial(x.estimated.interval, welfare(x.estimated)),
    "Fit save and load, estimated": lambda x: stored(x, x.estimated, cb.load_fit),
    "Mixture forecast": lambda x: x.mixture.forecast().table,
    "Mixture score": lambda x: partial(x.mixture.score, x.problem),
    "Mixture save and load": lambda x: stored(x, x.mixture, cb.load_mixture),
    "table": lambda x: partial(cb.table, {"one type": x.fit, "two": x.mixture}),
    "sample_posterior": lambda x: partial(cb.sample_posterior, x.problem, "causal-maxent", 100, 1),
    "Draws interval": lambda x: partial(x.draws.interval, welfare(x.draws)),
    "Draws regret_bound": lambda x: partial(x.draws.regret_bound, x.policy),
    "Draws forecast": lambda x: x.draws.forecast().table,
    "Draws score": lambda x: partial(x.draws.score, x.problem),
    "Draws save and load": lambda x: stored(x, x.draws, cb.load_draws),
    "compare": lambda x: partial(cb.compare, x.problem, ["causal-maxent", "boltzmann"]),
    "report": lambda x: partial(cb.report, x.comparison, x.new("report.html")),
    "sweep": lambda x: partial(cb.sweep, x.study, x.new("sweep"), workers=1),
    "plots weights": lambda x: drawn(cb.plots.weights, x.fit),
    "plots frequencies": lambda x: drawn(cb.plots.frequencies, x.fit, x.problem),
    "plots graph": lambda x: drawn(
        cb.plots.graph, x.mdp, x.reward, x.fit.forecast().flows, scattered(x.mdp.n_states)
    ),
    "plots grid": lambda x: drawn(cb.plots.grid, x.mdp, x.reward, x.policy, (1, x.mdp.n_states)),
    "plots posterior_grid": lambda x: drawn(
        cb.plots.posterior_grid, x.draws, None, (1, x.mdp.n_states)
    ),
    "command verify": lambda x: partial(
        command, "verify", x.saved(cb.certify(x.mdp, x.reward), "proof.json")
    ),
    "command fit": lambda x: partial(
        command, "fit", x.folder, "--method", "causal-maxent", "--out", x.new("fit")
    ),
    "command forecast": lambda x: partial(
        command, "forecast", x.folder, "--weight", f"{x.world.feature_names[0]}*=0.5"
    ),
    "command explain": lambda x: partial(command, "explain", x.known),
    "command explain demonstrations": lambda x: partial(
        command, "explain", x.folder, "--slack", 1, "--prior", "box(-1, 1)"
    ),
    "command posterior": lambda x: partial(
        command, "posterior", x.folder, "--draws", 100, "--chains", 1
    ),
    "command compare": lambda x: partial(command, "compare", x.folder),
    "command certify": lambda x: partial(command, "certify", x.known),
    "command panel": panel_command,
    "command network": lambda x: partial(
        command, "network", *map(x.written, x.network), "--out", x.new("network")
    ),
    "command sweep": lambda x: partial(
        command, "sweep", x.study, "--out", x.new("sweep"), "--workers", 1
    ),
}


def cpu_seconds():
    """Of this process and those that it waited for."""
    times = os.times()
    return process_time() + times.children_user + times.children_system


def seconds(work, inputs, limit):
    """Of the call that `work` makes. It raises TimeoutError past the limit."""
    call = work(inputs)
    signal.alarm(limit)
    try:
        begin = cpu_seconds()
        call()
        return cpu_seconds() - begin
    finally:
        signal.alarm(0)


def cell(work, shape, draws, limit):
    found = []
    try:
        for size in SIZES:
            found.append([seconds(work, inputs(shape, size, rng), limit) for rng in range(draws)])
    except (TimeoutError, cb.CvxbirlError) as error:
        print(f"{shape}: {error}", file=sys.stderr)
        return ", ".join([*(f"{median(each):.2g}" for each in found), type(error).__name__])
    small, large = (
        np.format_float_positional(median(each), 2, False, False, "-") for each in found
    )
    return f"{small}, {large} ({median(np.divide(found[1], found[0])):.0f}×)"


def out_of_time(*_):
    raise TimeoutError("past the time limit")


inputs = cache(Inputs)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=["*"])
    parser.add_argument("--shape", action="append", choices=shapes.SHAPES)
    parser.add_argument("--draws", type=int, default=1, help="of each problem")
    parser.add_argument("--limit", type=int, default=120, help="seconds for one call")
    options = parser.parse_args()
    chosen = options.shape or list(shapes.SHAPES)
    signal.signal(signal.SIGALRM, out_of_time)
    for method in ("causal-maxent", "boltzmann", "max-margin"):  # loads solvers and compiled code
        cb.fit(Inputs("tree", 2000, 0).problem, method)
    print(f"| Work | {' | '.join(chosen)} |\n{'|---' * (len(chosen) + 1)}|")
    for name, work in WORK.items():
        if any(fnmatch(name, pattern) for pattern in options.names):
            cells = (cell(work, shape, options.draws, options.limit) for shape in chosen)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
