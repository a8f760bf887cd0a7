"""cvxbirl beside other packages, each in an environment of its own. Answers are compared first.

The environments are built on first use, in .peers or in the folder that CVXBIRL_PEERS names.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import timed

import cvxbirl as cb

HERE = Path(__file__).parent
HOMES = Path(os.environ.get("CVXBIRL_PEERS", HERE.parent / ".peers"))
VERSIONS = {"quantecon": "0.11.4", "econirl": "0.1.1"}
TOLERANCE = 1e-8  # on the values; peer.py asks the same


def ask(peer, mdp, reward, **arrays):
    """The peer's time and answer."""
    home = HOMES / peer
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
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def _figures(seconds, theirs, difference):
    return {
        "seconds": seconds,
        "seconds, peer": theirs["seconds"],
        "speed-up": theirs["seconds"] / seconds,
        "peer's setting": theirs["setting"],
        "largest difference": float(difference),
    }


def planning(shape, size, discount, *, rng):
    """Against QuantEcon. The difference is in the values."""
    build = cb.worlds.gridworld if shape == "grid" else cb.worlds.random_model
    world = build(size, discount=discount, rng=rng)
    mdp = world.mdp
    reward = np.broadcast_to(world.reward.reshape(mdp.n_states, -1), mdp.shape).copy()
    theirs = ask("quantecon", mdp, reward)
    seconds, ours = timed(lambda: cb.plan(mdp, reward, tolerance=TOLERANCE), 4)
    difference = np.abs(ours.values - theirs["answer"]).max()
    if difference > 2 * TOLERANCE:
        raise ArithmeticError(
            f"The values differ by {difference}, so the times are not comparable."
        )
    return _figures(seconds, theirs, difference)


def estimation(size, *, rng):
    """Against econirl. The difference is in the log-likelihood."""
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(size, rng=rng), expert="soft", rng=rng)
    mdp, demos = problem.mdp, problem.demos
    columns = demos.state, demos.action, demos.next_state
    steps = np.stack([column.reshape(len(demos), -1) for column in columns], 1)
    features = problem.features.matrix.toarray().reshape(*mdp.shape, -1)
    theirs = ask("econirl", mdp, np.zeros(mdp.shape), steps=steps, features=features)
    seconds, _ = timed(lambda: cb.fit(problem, "causal-maxent"), 10)
    # The default prior is flat only where the data suffice, and the peer's always is.
    flat = cb.fit(problem, cb.likelihoods.CausalMaxEnt() * cb.priors.Flat())
    objective = cb.likelihoods.CausalMaxEnt().objective(problem)
    lead = flat.log_likelihood - objective.at(np.array(theirs["answer"])).value
    if lead < -1e-6:
        raise ArithmeticError(f"The peer's likelihood is higher by {-lead}.")
    return _figures(seconds, theirs, abs(lead))
