"""Whether a certificate proves that a value is at least, or at most, some number."""

import math
from dataclasses import dataclass
from fractions import Fraction

from cvxbirl.proofs.certificate import Certificate

PROVED = "proved"
REFUTED = "refuted"
UNDECIDED = "undecided"

Bound = Fraction | float  # a float is infinite


@dataclass(frozen=True)
class Gate:
    """A claim about the value from the initial distribution.

    Attributes:
        sign: -1 if it is about the opposite of the certificate's value.
        of_best: it is about the best value, and not only that of the certificate's policy.
    """

    at_least: Fraction | None
    at_most: Fraction | None
    sign: int = 1
    of_best: bool = False

    def outcome(self, certificate: Certificate) -> str:
        """PROVED, REFUTED or UNDECIDED. For an estimated model, it is about the real process."""
        judged = certificate.within if certificate.is_of_estimate else certificate
        if judged is None:
            return UNDECIDED
        lower, upper = sorted(self.sign * bound for bound in self._bounds(judged))
        least = -math.inf if self.at_least is None else self.at_least
        most = math.inf if self.at_most is None else self.at_most
        if upper < least or lower > most:
            return REFUTED
        return PROVED if least <= lower and upper <= most else UNDECIDED

    def _bounds(self, certificate: Certificate) -> tuple[Bound, Bound]:
        lower = _exact(certificate.value_lower)
        upper = _exact(certificate.value_upper)
        if certificate.exact_value is not None:
            lower = upper = certificate.exact_value
        if self.of_best:
            regret = _exact(certificate.regret_upper)
            upper = math.inf if regret == math.inf else upper + regret
        return lower, upper


def _exact(bound: float) -> Bound:
    return Fraction(bound) if math.isfinite(bound) else bound
