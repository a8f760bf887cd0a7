import os
import signal
import threading

import cvxpy as cp
import numpy as np
import pytest

from cvxbirl.optimise import solvers


@pytest.mark.skipif(os.name == "nt", reason="the signal would end the process")
@pytest.mark.parametrize("name", ["ECOS", "SCS"])
def test_ctrl_c_inside_a_solver_is_passed_on(name, monkeypatch):
    module = pytest.importorskip(name.lower())
    owner = getattr(module, "SCS", module)
    solve, signal_soon = owner.solve, threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))

    def interrupted(*arguments, **options):
        signal_soon.start()
        return solve(*arguments, **options)

    monkeypatch.setattr(owner, "solve", interrupted)
    rng, x = np.random.default_rng(0), cp.Variable(300)
    misfit = cp.norm1(rng.standard_normal((600, 300)) @ x - rng.standard_normal(600))
    try:
        with pytest.raises(KeyboardInterrupt):
            list(solvers.attempts(-misfit, [], (name,)))
    finally:
        signal_soon.cancel()
