"""The likelihood-ratio test of a smaller model against a larger one that contains it.

If a smaller model with d fewer unknowns is true, twice the larger's gain in log-likelihood is about
χ²(d). Where a trajectory's decisions are correlated the gain varies more, and is scaled down.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc, fdtrc

from cvxbirl.errors import InputError
from cvxbirl.model.checks import whole
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.fit import Fit
from cvxbirl.results.uncertainty import exceeds_chance

UNRESOLVED_GAIN = 1e-6  # of a maximised log-likelihood, as a share of it


CLUSTERED = (
    "Clustered by trajectory: p is that of the statistic over {:.3g}, among {:g} trajectories."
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
        scale: how much more the gain varies between trajectories than independent decisions
            would make it. `p_value` is that of the statistic over this.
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
    if gain < -UNRESOLVED_GAIN * max(1, abs(larger.log_likelihood)):
        raise InputError(
            f"likelihood_ratio: the smaller model fits better ({smaller.log_likelihood:.3f} to "
            f"{larger.log_likelihood:.3f}), so the larger does not contain it, or its fit missed "
            "the maximum. Check the order, or compare them by AIC in `table`."
        )
    statistic = 2 * max(gain, 0.0)
    plain = LikelihoodRatio(statistic, degrees, float(chdtrc(degrees, statistic)))
    if smaller.sample is None or larger.sample is None:
        return replace(plain, notes=(NOT_CLUSTERED,)) if larger.error_kind == "clustered" else plain
    if larger.record.errors in ("scores", "hessian") or gain <= UNRESOLVED_GAIN:
        return plain
    gains = larger.sample[0] - smaller.sample[0]
    copies = larger.sample[1]
    return _clustered(plain, gains, copies, larger.error_kind == "clustered")


def _clustered(plain: LikelihoodRatio, gains: Array, copies: Array, known: bool) -> LikelihoodRatio:
    """The test for correlated decisions, if they are `known` to be or these gains show it.

    With δ the difference of the two fits, the statistic is about δᵀHδ, and the scatter of the
    trajectories' gains about δᵀCδ, for the clustered outer product C. Their ratio is the scale.
    For one restriction the scaled test is the clustered t-test, and for more it errs on the safe
    side. Neither needs to know how the smaller model lies in the larger.
    """
    groups = copies.sum()
    if groups < 2:
        return plain
    scatter = copies @ (gains - np.average(gains, weights=copies)) ** 2 * groups / (groups - 1)
    scale = max(1.0, float(scatter / plain.statistic))
    if not (known or exceeds_chance(scale, groups - 1)):
        return plain
    p_value = fdtrc(plain.degrees, groups - 1, plain.statistic / scale / plain.degrees)
    notes = (CLUSTERED.format(scale, groups),)
    return replace(plain, p_value=float(p_value), notes=notes, scale=scale)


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
