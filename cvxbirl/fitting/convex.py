"""Three routes to the mode of a concave posterior. A duality gap says when each has found it.

The log-likelihood is link(f(w)), where f is the value of a linear program in V. Two routes solve
for V and w together, by a general solver or by the package's own interior point. The third needs
only a planner, which gives a plane above f at any weights.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, UnboundedError, UnexplainedError
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.convex_form import MAX_PROGRAM, ConvexForm
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise import cutting_planes, polyhedral
from cvxbirl.optimise.basis import reduced_basis
from cvxbirl.optimise.concave import RELATIVE_GAP, BoundedMaximum, Concave, NoMaximum
from cvxbirl.optimise.polyhedral import Infeasible, Polyhedral
from cvxbirl.optimise.space import WeightSpace
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.finite_values import no_finite_values

MAX_INTERLINKED = 15_000  # states; the full factors of so many take 1 GB
# A value below this share of a return is as good as zero, and its gap is judged against that share.
# A return is one reward times the horizon, taken as long enough for the solvers' own rounding.
NEGLIGIBLE = 1e-4
LEAST_HORIZON = 100
UNDISCOUNTED_HORIZON = 1000
CANCELLED = 1e-5  # a value below this share of its terms has lost the digits that a gap needs
SLIGHT_LEAD = 0.01  # of the tolerance: an answer must beat a zero reward by its gap and this


def by_program(task: Task) -> Solution:
    """Hand the whole program to cvxpy, and try the next solver when an answer fails its check."""
    maximise = partial(polyhedral.maximise, solver=task.options.solver)
    return _solution(task, partial(_whole, task, maximise))


def by_interior_point(task: Task) -> Solution:
    """Solve the whole program by sparse factors of its normal equations."""
    from cvxbirl.optimise import interior  # it loads the compiler

    return _solution(task, partial(_whole, task, interior.maximise))


def by_cutting_planes(task: Task) -> Solution:
    """Each plan gives a plane above f, so no program over the states is ever solved."""
    target = _target(task)
    oracle = task.objective.oracle
    nearest_zero = task.space.support.nearest(0 * target.unit, target.unit)
    start, _ = task.finite.first_finite(oracle, nearest_zero)
    guess = None if task.start is None else task.space.support.nearest(task.start, target.unit)
    return _solution(task, partial(cutting_planes.maximise, target, oracle, start, guess))


def _whole(task: Task, maximise: Callable[[Concave, Polyhedral], BoundedMaximum]) -> BoundedMaximum:
    """The program over V and w together, with independent features if the prior allows that."""
    form: ConvexForm = task.objective
    prior = task.prior
    features = form.problem.features
    _require_factors(form)
    basis = reduced_basis(form.reward_rows(), features.sizes) if prior.is_quadratic else None
    if basis and basis.columns.size and basis.is_enough_for(prior.root):
        form = form.on(form.problem.replace(features=features.given @ sp.csr_array(basis.columns)))
        rank = basis.columns.shape[1]
        space = WeightSpace(prior.in_basis(basis.columns), np.ones(rank), np.zeros((rank, 0)))
        answer = _maximum(replace(task, objective=form, space=space), maximise)
        return replace(answer, weights=basis.weights(answer.weights))
    return _maximum(task, maximise)


def _maximum(
    task: Task, maximise: Callable[[Concave, Polyhedral], BoundedMaximum]
) -> BoundedMaximum:
    """The maximum of the program as it stands. Terms that cancel set a floor under its gap."""
    form = task.objective
    target = _target(task)
    # An empty prior has a message of its own.
    task.space.support.nearest(0 * target.unit, target.unit)
    function = Polyhedral.of(form.program, len(target.unit))
    function = replace(function, size=form.scales(task.prior)[1], oracle=form.oracle)
    terms = target.link.size(function.size) * np.abs(function.gain[: -len(target.unit)]).sum()
    return maximise(replace(target, negligible=max(target.negligible, CANCELLED * terms)), function)


def _target(task: Task) -> Concave:
    """The prior and the link, with the sizes against which a gap is judged."""
    form: ConvexForm = task.objective
    unit, size = form.scales(task.prior)
    discount = form.problem.mdp.discount
    horizon = UNDISCOUNTED_HORIZON if discount == 1 else max(LEAST_HORIZON, 1 / (1 - discount))
    negligible = NEGLIGIBLE * horizon * form.link.size(size)
    if form.link.power == 2 or task.prior.curvatures.all():
        # A large reward, or its square, would hide the log prior, whose unit is 1.
        negligible = min(negligible, max(1, RELATIVE_GAP * negligible))
    repair = partial(task.finite.repair, also=form.oracle)
    return Concave(task.prior, unit, negligible, form.link, task.trace, repair)


def _solution(task: Task, maximise: Callable[[], BoundedMaximum]) -> Solution:
    """Run an optimiser, and put its answer or its proof that there is none in the model's terms."""
    form: ConvexForm = task.objective
    try:
        answer = maximise()
    except NoMaximum as rising:
        raise InputError(
            f"The posterior is unbounded: it has reached {rising.value:.3g} at weights as large as "
            f"{np.abs(rising.weights).max():.3g}, and still rises with them. Bound them with a Box "
            "or Simplex prior."
        ) from None
    except Infeasible:
        if form.oracle:  # V* meets the constraints wherever it is finite
            raise no_finite_values() from None
        finite = " and that keep values finite" if form.problem.mdp.discount == 1 else ""
        raise UnexplainedError(
            f"The features cannot explain the data with any weights that the prior allows{finite}. "
            "Widen the prior, or add features."
        ) from None
    weights = answer.weights
    policy = form.mixed_policy(weights, answer.multipliers) if answer.multipliers else None
    # By duality, the value that a game's mixed policy secures is minus the bound.
    value = answer.value - task.prior.value(weights) if policy is None else -answer.bound
    return Solution(
        weights,
        value,
        answer.gap,
        answer.converged,
        policy=policy,
        beats_zero=_beats_zero(task, answer),
    )


def _beats_zero(task: Task, answer: BoundedMaximum) -> bool:
    """Whether it does better than zero weights, and than its own part that changes no behaviour."""
    form = task.objective
    prior = task.prior
    if form.oracle is None:
        return not form.is_zero(answer.weights)
    target = _target(task)
    spread = task.space.spread
    null = task.space.null
    null_part = null @ (null.T @ (answer.weights * spread)) / spread
    if prior.support.sums_to_one and null_part.sum() > 0:
        null_part /= null_part.sum()

    def value(weights: Array) -> float:
        try:
            return target.value(form.oracle(weights)[0], weights)
        except UnboundedError:
            return -np.inf

    rivals = filter(prior.support.contains, (0 * null_part, null_part))
    best_rival = max(map(value, rivals), default=-np.inf)
    return answer.value > best_rival + answer.gap + SLIGHT_LEAD * target.tolerance(answer.value)


def _require_factors(form: ConvexForm) -> None:
    """Refuse a model on which the program's factors would not fit in memory."""
    mdp = form.problem.stacked.mdp
    remedy = "Use causal-maxent or boltzmann, which need no factors."
    if mdp.transitions.nnz > MAX_PROGRAM:
        raise InputError(
            f"This model has {mdp.transitions.nnz:,} transitions, and a convex program over its "
            f"states is limited to {MAX_PROGRAM:,}. {remedy}"
        )
    if mdp.n_states > MAX_INTERLINKED and not is_narrow(mdp):
        raise InputError(
            "This model's states are as interlinked as a random graph's, so the convex program's "
            f"factors are full, and it is limited to {MAX_INTERLINKED:,} states. {remedy}"
        )
