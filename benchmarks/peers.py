"""cvxbirl beside other packages, each in an environment of its own. Answers are compared first."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import peak_gigabytes, timed

import cvxbirl as cb

HERE = Path(__file__).parent
VERSIONS = {"quantecon": "0.11.4", "econirl": "0.1.1"}
TIME_OUT = 600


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


def _row(seconds, theirs, **comparison):
    row = {"cvxbirl s": seconds, "GB": peak_gigabytes()}
    if theirs is None:
        return row | {"peer s": f"timed out at {TIME_OUT}"}
    return (
        row
        | {
            "peer s": theirs["seconds"],
            "setting": theirs["setting"],
            "speed-up": theirs["seconds"] / seconds,
        }
        | comparison
    )


def planning(shape, size, discount):
    build = cb.worlds.gridworld if shape == "grid" else cb.worlds.random_model
    world = build(size, discount=discount)
    mdp = world.mdp
    reward = np.broadcast_to(world.reward.reshape(mdp.n_states, -1), mdp.shape).copy()
    theirs = ask("quantecon", mdp, reward)
    seconds, ours = timed(lambda: cb.plan(mdp, reward, tolerance=1e-8), 4)
    difference = theirs and np.abs(ours.values - theirs["answer"]).max()
    if theirs and difference > 2e-8:
        raise SystemExit(f"The values differ by {difference}, so the times are not comparable.")
    return _row(seconds, theirs, **{"largest difference": difference})


def estimation(size):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(size), expert="soft")
    mdp, demos = problem.mdp, problem.demos
    steps = np.stack([x.reshape(200, -1) for x in (demos.state, demos.action, demos.next_state)], 1)
    features = problem.features.matrix.toarray().reshape(*mdp.shape, -1)
    theirs = ask("econirl", mdp, np.zeros(mdp.shape), steps=steps, features=features)
    seconds, ours = timed(lambda: cb.fit(problem, "causal-maxent"), 10)
    objective = cb.likelihoods.CausalMaxEnt().objective(problem)
    lead = theirs and ours.log_likelihood - objective.at(np.array(theirs["answer"])).value
    if theirs and lead < -1e-6:
        raise SystemExit(f"The peer's likelihood is higher by {-lead}.")
    return _row(seconds, theirs, **{"log-likelihood lead": lead})
