"""The likelihood-ratio test of a smaller model against a larger one that contains it.

If a smaller model with d fewer unknowns is true, twice the larger's gain in log-likelihood is about
χ²(d). Where a trajectory's decisions are correlated, or the transitions are estimated, the gain
varies more, and is scaled down.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import lsqr
from scipy.special import chdtrc, fdtrc

from cvxbirl.errors import InputError
from cvxbirl.model.checks import whole
from cvxbirl.numerics.arrays import NONE, Array, incidence, with_data
from cvxbirl.results.fit import Fit
from cvxbirl.results.intervals import with_the_discount
from cvxbirl.results.uncertainty import exceeds_chance

UNRESOLVED_GAIN = 1e-6  # of a maximised log-likelihood, as a share of it
SAME_CHANCE = 1e-6  # two models' probabilities of a move are equal if they are this close
SINGULAR = 1e-10  # a variance below this share of the largest is zero

CLUSTERED = "Clustered by {}: p is that of the statistic over {:.3g}, among {:g} {}."
ESTIMATED = "The transitions are estimated: p is that of the statistic over {:.3g}."
AS_EXACT = (
    "The test takes the estimated transitions as exact, so p may be too small. To allow for their "
    "error, the larger fit needs its whole covariance, and a model that remembers its log."
)
OTHER_TRANSITIONS = (
    "likelihood_ratio: the two models' transitions differ ({}), so the gain is not that of the "
    "added weights alone. Give both the same transitions: for a panel, the same `laws` for the "
    "columns that they share. Or fit the larger problem twice, once with the added weights Fixed "
    "at 0."
)
NOT_CLUSTERED = (
    "The larger fit's errors are clustered, but these stored fits hold too little for the test to "
    "be. So p may be too small: fit both again."
)


@dataclass(frozen=True, repr=False)
class LikelihoodRatio:
    """A test of a smaller model against a larger one that contains it.

    Attributes:
        statistic: twice the gain in log-likelihood.
        degrees: of freedom.
        p_value: the chance of so large a gain if the smaller model is true.
        notes: reasons to doubt that chance.
        scale: how much more the gain varies than independent decisions in a known model would
            make it. `p_value` is that of the statistic over this.
    """

    statistic: float
    degrees: int
    p_value: float
    notes: tuple[str, ...] = ()
    scale: float = 1.0

    def __repr__(self) -> str:
        degrees = f"{self.degrees} {'degree' if self.degrees == 1 else 'degrees'} of freedom"
        head = f"Likelihood ratio {self.statistic:.3f} on {degrees}: p = {self.p_value:.3g}"
        return "\n".join([head, *self.notes])


def likelihood_ratio(smaller: Fit, larger: Fit, degrees: int | None = None) -> LikelihoodRatio:
    """Test whether the larger model explains the same demonstrations better than chance would.

    Args:
        smaller: a special case of the larger, with fewer features or with some `Fixed`.
        larger: a fit by the same likelihood.
        degrees: the number of restrictions. By default, the difference in the number of free,
            identified weights. Give it for fits at two given discounts.
    """
    for name, fit in (("smaller", smaller), ("larger", larger)):
        _check_maximum(fit, name)
    _check_comparable(smaller, larger)
    degrees = _degrees(smaller, larger) if degrees is None else whole(degrees, "degrees", 1)
    gain = larger.log_likelihood - smaller.log_likelihood
    fits_worse = gain < -UNRESOLVED_GAIN * max(1, abs(larger.log_likelihood))
    if fits_worse or _is_estimated(smaller) or _is_estimated(larger):
        _check_transitions(smaller, larger)
    if fits_worse:
        raise InputError(
            f"likelihood_ratio: the smaller model fits better ({smaller.log_likelihood:.3f} to "
            f"{larger.log_likelihood:.3f}), so the larger does not contain it, or its fit missed "
            "the maximum. Check the order, or compare them by AIC in `table`."
        )
    statistic = 2 * max(gain, 0.0)
    plain = LikelihoodRatio(statistic, degrees, float(chdtrc(degrees, statistic)))
    result, scale_degrees = _allowing_for_clusters(plain, smaller, larger)
    if not _is_estimated(larger) or gain <= UNRESOLVED_GAIN:
        return result
    return _allowing_for_the_model(result, scale_degrees, smaller, larger)


def _is_estimated(fit: Fit) -> bool:
    """Whether the fit's likelihood rests on transitions that have an error."""
    problem = fit.expert.problem
    if problem is None or problem.estimation is None or not fit.record.data.decisions:
        return False
    return fit.record.data.model_is_estimated or problem.estimation.is_forgetful


def _scaled(
    test: LikelihoodRatio, scale: float, scale_degrees: float, note: str
) -> LikelihoodRatio:
    """The test of the statistic over a scale, which is itself an estimate with so many degrees."""
    statistic = test.statistic / scale
    if np.isfinite(scale_degrees):
        p_value = fdtrc(test.degrees, scale_degrees, statistic / test.degrees)
    else:
        p_value = chdtrc(test.degrees, statistic)
    return replace(test, p_value=float(p_value), notes=(*test.notes, note), scale=scale)


def _allowing_for_clusters(
    plain: LikelihoodRatio, smaller: Fit, larger: Fit
) -> tuple[LikelihoodRatio, float]:
    """The test for correlated decisions, if there are any; and the degrees of its scale.

    With δ the difference of the two fits, the statistic is about δᵀHδ, and the scatter of the
    trajectories' gains about δᵀCδ, for the clustered outer product C. Their ratio is the scale.
    For one restriction the scaled test is the clustered t-test, and for more it errs on the safe
    side. Neither needs to know how the smaller model lies in the larger.
    """
    known = larger.error_kind == "clustered"
    if smaller.sample is None or larger.sample is None:
        return (replace(plain, notes=(NOT_CLUSTERED,)) if known else plain), np.inf
    copies = larger.sample[1]
    groups = copies.sum()
    has_gain = plain.statistic > 2 * UNRESOLVED_GAIN
    if larger.record.errors in ("scores", "hessian") or not has_gain or groups < 2:
        return plain, np.inf
    gains = larger.sample[0] - smaller.sample[0]
    scatter = copies @ (gains - np.average(gains, weights=copies)) ** 2 * groups / (groups - 1)
    scale = max(1.0, float(scatter / plain.statistic))
    named = larger.record.data.clusters is not None
    if not (known or named or exceeds_chance(scale, groups - 1)):
        return plain, np.inf
    by, among = ("the named clusters", "of them") if named else ("trajectory", "trajectories")
    return _scaled(plain, scale, groups - 1, CLUSTERED.format(by, scale, groups, among)), groups - 1


def _allowing_for_the_model(
    test: LikelihoodRatio, scale_degrees: float, smaller: Fit, larger: Fit
) -> LikelihoodRatio:
    """The test with the error of the transitions added to its scale.

    The gain is that of one contrast of the unknowns, e = Hδ. The statistic assumes its variance to
    be eᵀH⁻¹e, and the model's error V adds eᵀVe. Where δ is not known, the worst e is taken.
    """
    known = larger.uncertainty
    if known is not None:
        known = with_the_discount(known, larger.record.estimated_discount, larger.discount)
    if known is None or known.whole is None or known.whole.model is None:
        return replace(test, notes=(*test.notes, AS_EXACT))
    model = known.whole.model
    to_x = np.outer(known.spread, known.spread)
    variances, axes = scipy.linalg.eigh(model.inverse * to_x)
    seen = variances > SINGULAR * variances.max()
    whitening = axes[:, seen] / np.sqrt(variances[seen])
    ratios = whitening.T @ (model.matrix * to_x) @ whitening
    difference = _difference(smaller, larger, len(known.spread))
    if difference is None:
        added = np.linalg.eigvalsh(ratios).max(initial=0)
    else:
        contrast = whitening.T @ (difference * known.spread)
        added = contrast @ ratios @ contrast / (contrast @ contrast or 1)
    scale = test.scale + float(added)
    scatter = (test.scale / scale) ** 2 / scale_degrees + (added / scale) ** 2 / model.degrees
    return _scaled(test, scale, 1 / scatter if scatter else np.inf, ESTIMATED.format(scale))


def _difference(smaller: Fit, larger: Fit, unknowns: int) -> Array | None:
    """δ: the larger fit's unknowns, less those that give the smaller; None if unknown."""
    has_discount = unknowns > len(larger.weights)
    if smaller.discount != larger.discount and not has_discount:
        return None
    problem = larger.expert.problem
    if set(smaller.feature_names) <= set(larger.feature_names):
        by_name = dict(zip(smaller.feature_names, smaller.weights))
        difference = larger.weights - [by_name.get(name, 0) for name in larger.feature_names]
    elif problem is not None and smaller.states == larger.states:
        features = problem.features
        matrix = features.matrix
        rewards = (larger.reward - smaller.reward).ravel()
        scaled = with_data(matrix, matrix.data / features.sizes[matrix.indices])
        difference = lsqr(scaled, rewards)[0] / features.sizes
    else:
        return None
    return np.append(difference, larger.discount - smaller.discount) if has_discount else difference


def _check_transitions(smaller: Fit, larger: Fit) -> None:
    """Refuse a larger model whose moves, seen in the smaller's states, have other chances.

    Its states may be finer, as with a covariate or a history. The demonstrations tell which
    coarse state each stands for, and a move to one that they never show may count for any.
    """
    coarse = smaller.expert.problem
    fine = larger.expert.problem
    stands_for = _coarse_states(smaller, larger)
    if coarse is None or fine is None or stands_for is None or smaller.actions != larger.actions:
        return
    known = np.flatnonzero(stands_for != NONE)
    state, action = np.nonzero(fine.mdp.available[known] & coarse.mdp.available[stands_for[known]])
    pairs = known[state] * fine.mdp.n_actions + action
    coarse_pairs = stands_for[known[state]] * fine.mdp.n_actions + action
    merging = incidence(known, stands_for[known], (fine.mdp.n_states, coarse.mdp.n_states))
    merged = fine.mdp.transitions[pairs] @ merging
    excess = (merged - coarse.mdp.transitions[coarse_pairs]).tocoo()
    if excess.data.max(initial=0) > SAME_CHANCE:
        worst = excess.data.argmax()
        move = f"{fine.mdp.name(pairs[excess.row[worst]])} leads to"
        successor = smaller.states[excess.col[worst]]
        where = f'in the larger, {move} "{successor}" with a chance {excess.data[worst]:.2g} higher'
        raise InputError(OTHER_TRANSITIONS.format(where))


def _coarse_states(smaller: Fit, larger: Fit) -> Array | None:
    """For each of the larger's states, the one state of the smaller that it stands for, or NONE."""
    if smaller.states == larger.states:
        return np.arange(len(larger.states))
    coarse = smaller.problem.demos if smaller.problem else None
    fine = larger.problem.demos if larger.problem else None
    if coarse is None or fine is None:
        return None
    seen = (coarse.next_state != NONE) & (fine.next_state != NONE)
    own = np.append(fine.state, fine.next_state[seen])
    other = np.append(coarse.state, coarse.next_state[seen])
    stands_for = np.full(len(larger.states), NONE)
    stands_for[own] = other
    stands_for[own[stands_for[own] != other]] = NONE
    return stands_for


def _check_maximum(fit: Fit, name: str) -> None:
    """Refuse all but a maximum of the probability of a sample."""
    if not isinstance(fit, Fit):
        raise InputError(f"likelihood_ratio: `{name}` must be a Fit, not {type(fit).__name__}.")
    data = fit.record.data
    if data.penalised is None:
        cause = "was stored without a record of its demonstrations. Fit it again"
    elif not data.is_probability:
        cause = "has no probability of the data. Use causal-maxent, boltzmann or maxent"
    elif data.choices_sha256 is None:
        cause = "is of a policy, which is no sample. Fit demonstrations"
    elif data.penalised:
        kind = "a prior tuned to the data" if fit.record.auto_weight else "a prior"
        cause = (
            f"has {kind}, {fit.prior}, so it is no maximum of the likelihood. Fit with "
            "prior=Flat(), or compare the two by `score` on held-out trajectories"
        )
    else:
        return
    raise InputError(f"likelihood_ratio: the {name} fit {cause}.")


def _check_comparable(smaller: Fit, larger: Fit) -> None:
    """Refuse fits of different data, or by different likelihoods."""
    if smaller.states == larger.states:
        hashes = {fit.record.data.demonstrations_sha256 for fit in (smaller, larger)}
    else:
        hashes = {fit.record.data.choices_sha256 for fit in (smaller, larger)}
    if len(hashes) > 1:
        raise InputError(
            "likelihood_ratio: the fits are of different demonstrations. Fit both to the same "
            "trajectories, in the same order."
        )
    if smaller.record.data.clusters != larger.record.data.clusters:
        raise InputError("likelihood_ratio: the fits have different clusters. Give both the same.")
    kinds = {(type(fit.agent), getattr(fit.agent, "discounted", True)) for fit in (smaller, larger)}
    if len(kinds) > 1:
        raise InputError(
            f"likelihood_ratio: {smaller.method} is no special case of {larger.method}. Use one "
            "method for both, or `compare` the methods."
        )


def _degrees(smaller: Fit, larger: Fit) -> int:
    """The number of restrictions: how many more free, identified unknowns the larger has."""
    few = smaller.record.data.parameters
    many = larger.record.data.parameters
    estimated = larger.discount_interval is not None
    if smaller.discount != larger.discount and not estimated:
        cause = "the fits have different discounts"
    elif few is None or many is None:
        cause = "a prior's own constraints cannot be counted"
    elif many <= few:
        cause = f"the larger fit has {many} free weights, and the smaller {few}"
    else:
        return many - few
    raise InputError(
        f"likelihood_ratio: {cause}. Put the smaller model first, and give the number of "
        "restrictions, such as degrees=1."
    )
