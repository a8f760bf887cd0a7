"""cvxbirl beside other packages, each in an environment of its own. Answers are compared first."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from measure import peak_gigabytes, timed

import cvxbirl as cb

HERE = Path(__file__).parent
VERSIONS = {"quantecon": "0.11.4", "econirl": "0.1.1"}
TIME_OUT = 600
DRAWS = 5  # of each problem: the speed-up depends much on the reward
TOLERANCE = 1e-8  # on the values; peer.py asks the same


def ask(peer, mdp, reward, **arrays):
    """The peer's time and answer, or None if it runs out of time."""
    home = HERE.parent / ".peers" / peer
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        install = [python, "-m", "pip", "install", "-q", f"{peer}=={VERSIONS[peer]}"]
        subprocess.run(install, check=True, stdout=sys.stderr)
        (home / "ready").touch()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.npz"
        matrix = {name: getattr(mdp.transitions, name) for name in ("data", "indices", "indptr")}
        np.savez(path, discount=mdp.discount, reward=reward, **matrix, **arrays)
        command = [python, HERE / "peer.py", peer, path]
        try:
            done = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=TIME_OUT)
        except subprocess.TimeoutExpired:
            return None
    return json.loads(done.stdout.splitlines()[-1])


def _summary(draws):
    """The median of each figure over the draws, and the range of the speed-up."""
    finished = [draw for draw in draws if "peer s" in draw]
    row = {"cvxbirl s": median(draw["cvxbirl s"] for draw in draws), "GB": peak_gigabytes()}
    if len(finished) < len(draws):
        return row | {"peer s": f"timed out at {TIME_OUT} in {len(draws) - len(finished)} draws"}
    ratios = [draw["peer s"] / draw["cvxbirl s"] for draw in draws]
    return row | {
        "peer s": median(draw["peer s"] for draw in draws),
        "settings": ", ".join(dict.fromkeys(draw["setting"] for draw in draws)),
        "speed-up": median(ratios),
        "range": f"{min(ratios):.3g} to {max(ratios):.3g}",
        "largest difference": max(draw["difference"] for draw in draws),
    }


def _draw(seconds, theirs, difference):
    return {
        "cvxbirl s": seconds,
        "peer s": theirs["seconds"],
        "setting": theirs["setting"],
        "difference": float(difference),
    }


def planning(shape, size, discount):
    """Against QuantEcon. The difference is in the values."""
    return _summary([_plan(shape, size, discount, seed) for seed in range(DRAWS)])


def estimation(size):
    """Against econirl. The difference is in the log-likelihood."""
    return _summary([_estimate(size, seed) for seed in range(DRAWS)])


def _plan(shape, size, discount, seed):
    build = cb.worlds.gridworld if shape == "grid" else cb.worlds.random_model
    world = build(size, discount=discount, rng=seed)
    mdp = world.mdp
    reward = np.broadcast_to(world.reward.reshape(mdp.n_states, -1), mdp.shape).copy()
    theirs = ask("quantecon", mdp, reward)
    seconds, ours = timed(lambda: cb.plan(mdp, reward, tolerance=TOLERANCE), 4)
    if theirs is None:
        return {"cvxbirl s": seconds}
    difference = np.abs(ours.values - theirs["answer"]).max()
    if difference > 2 * TOLERANCE:
        raise SystemExit(f"The values differ by {difference}, so the times are not comparable.")
    return _draw(seconds, theirs, difference)


def _estimate(size, seed):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(size, rng=seed), expert="soft", rng=seed)
    mdp, demos = problem.mdp, problem.demos
    columns = demos.state, demos.action, demos.next_state
    steps = np.stack([column.reshape(len(demos), -1) for column in columns], 1)
    features = problem.features.matrix.toarray().reshape(*mdp.shape, -1)
    theirs = ask("econirl", mdp, np.zeros(mdp.shape), steps=steps, features=features)
    seconds, _ = timed(lambda: cb.fit(problem, "causal-maxent"), 10)
    if theirs is None:
        return {"cvxbirl s": seconds}
    # The default prior is flat only where the data suffice, and the peer's always is.
    flat = cb.fit(problem, cb.likelihoods.CausalMaxEnt() * cb.priors.Flat())
    objective = cb.likelihoods.CausalMaxEnt().objective(problem)
    lead = flat.log_likelihood - objective.at(np.array(theirs["answer"])).value
    if lead < -1e-6:
        raise SystemExit(f"The peer's likelihood is higher by {-lead}.")
    return _draw(seconds, theirs, abs(lead))
