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
    rng, x = np.random.default_rng(0), cp.Variable(130)
    misfit = cp.norm1(rng.standard_normal((260, 130)) @ x - rng.standard_normal(260))
    # A job in the background ignores the signal, which would lose it while the solver sets up.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            solvers.solve(-misfit, [], lambda: x.value, (name,))
    finally:
        signal_soon.cancel()
        signal.signal(signal.SIGINT, inherited)


def test_the_dual_bound_meets_a_known_maximum():
    x = cp.Variable(2)
    goal = 3 + x[0] - cp.sum_squares(x - np.array([1, 2]))
    assert solvers.dual_bound(goal, []) == pytest.approx(4.25, abs=1e-8)
    assert solvers.dual_bound(cp.sum(x), [cp.norm(x) <= 1]) == pytest.approx(2**0.5, abs=1e-8)
    bound = solvers.dual_bound(cp.sum(x), [cp.log_sum_exp(x) <= 0])
    assert bound == pytest.approx(-2 * np.log(2), abs=1e-6)


def test_the_dual_bound_still_holds_when_the_solver_stops_early(monkeypatch):
    monkeypatch.setitem(solvers._OPTIONS, "CLARABEL", {"max_iter": 2})
    x = cp.Variable(2)
    assert solvers.dual_bound(cp.sum(x), [cp.norm(x) <= 1, x[0] <= 0.6]) > 1.4


def test_only_constraints_that_cannot_be_met_are_called_infeasible():
    x = cp.Variable(2)
    assert solvers.is_infeasible([cp.norm(x) <= 1, x[0] >= 1.001])
    assert not solvers.is_infeasible([cp.norm(x) <= 1, x[0] >= 1])
    assert not solvers.is_infeasible([1e-5 * x[0] >= 1])


def test_a_refused_answer_goes_to_the_next_solver_and_zero_is_an_answer():
    x, heard, verdicts = cp.Variable(), [], [None, 0.0]
    program = -x, [x >= 0]
    found = solvers.solve(*program, lambda: verdicts.pop(0), on_status=lambda *s: heard.append(s))
    assert found == 0 and len(heard) == 2 and heard[0] == ("CLARABEL", "solved")
    assert solvers.solve(*program, lambda: None) is None


def test_an_unsolved_program_is_never_checked():
    x = cp.Variable()
    assert solvers.solve(x, [x >= 0], lambda: "checked") is None
    assert solvers.solve(x, [x >= 1, x <= 0], lambda: "checked") is None


def test_constraint_generation_finds_a_polygons_corner_from_a_few_of_its_sides():
    angles = 2 * np.pi * (np.arange(100) + 0.5) / 100
    sides, x, known = np.column_stack([np.cos(angles), np.sin(angles)]), cp.Variable(2), [50]

    def check():
        excess = sides @ x.value - 1
        if excess.max() > 1e-9:
            known.append(excess.argmax())
            raise solvers.Extended
        return x.value

    def pose():
        constraints = [sides[known] @ x <= 1, cp.abs(x) <= 2]
        return solvers.Relaxation(x[0], constraints, check, solvers.SIMPLEX_FIRST)

    corner = next(solvers.constraint_generation(pose))
    assert corner == pytest.approx([1 / np.cos(np.pi / 100), 0], abs=1e-8)
    assert len(known) < 20
