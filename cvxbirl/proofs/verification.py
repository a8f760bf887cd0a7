"""`verify`: check a certificate file, and that it is about a given problem."""

import gc
import math
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cvxbirl import checker
from cvxbirl.errors import InputError, InvalidCertificateError, needs_memory
from cvxbirl.files.atomic import PathLike
from cvxbirl.proofs.wording import fraction_text, signed, statement, value_statement

if TYPE_CHECKING:
    from cvxbirl.model.problem import Problem


@dataclass(frozen=True, repr=False)
class Claim:
    """What a valid certificate proves.

    `verdict`, the bounds on the regret and the value, `exact_value`, `witness`, `radius` and
    `endless` are as on a `Certificate`. A file of version 1 has infinite bounds on the value.

    Attributes:
        tolerance: the regret that was accepted as near-optimal, if one was given.
        relative_tolerance: the same, as a share of |V*|.
        intervals: whether it holds for every model within the file's intervals.
        from_initial: whether the regret is measured from the initial distribution.
        witness_labels: the witness's state and action, by label.
    """

    verdict: str
    regret_lower: float
    regret_upper: float
    value_lower: float
    value_upper: float
    exact_value: Fraction | None
    witness: tuple[int, int] | None
    radius: float | None
    tolerance: float | None
    relative_tolerance: float | None
    intervals: bool
    from_initial: bool
    endless: str | None
    witness_labels: tuple[str, str] | None
    matches: tuple[str, ...]  # the parts of the given problem that it was compared with

    def summary(self, sign: int = 1) -> dict[str, Any]:
        """The claim by label. A sign of -1 negates the values, as for a `Certificate`."""
        record = asdict(self)
        record["witness"] = record.pop("witness_labels")
        bounds = signed(self.value_lower, self.value_upper, sign)
        record["value_lower"], record["value_upper"] = bounds
        record["exact_value"] = fraction_text(self.exact_value and sign * self.exact_value)
        return record | {"stuck": math.isinf(self.regret_lower)}

    def __repr__(self) -> str:
        return self.describe()

    def describe(self, sign: int = 1) -> str:
        """What it prints as. A sign of -1 negates the values."""
        claim = self.verdict, self.regret_lower, self.regret_upper, self.radius
        lines = [statement(*claim, self.from_initial, self.endless, self.intervals)]
        if (self.value_lower, self.value_upper) != (-math.inf, math.inf):
            lines.append(
                value_statement(self.value_lower, self.value_upper, self.exact_value, sign)
            )
        if self.witness_labels:
            state, action = self.witness_labels
            better = f'"{action}"'
            if self.endless == "allowed" or math.isinf(self.regret_lower):
                better = f"a policy that takes {better}"  # taken only once, it may gain nothing
            lines.append(f'  In state "{state}", {better} does better than the policy.')
        if self.matches:
            lines.append(f"It is about the given problem's {', '.join(self.matches)}.")
        return "\n".join(lines)


@needs_memory("verifying the certificate", "states or transitions")
def verify(path: PathLike, problem: "Problem | PathLike | None" = None) -> Claim:
    """Check a certificate file in exact arithmetic, trusting nothing that the prover computed.

    Args:
        path: a file written by `Certificate.save`.
        problem: a problem or its folder. The certificate must then be about that model, and
            about its reward, its policy and its model's `endless` if it has them.

    Returns:
        The claim that the file proves.

    Raises:
        InvalidCertificateError: if the proof fails, or is about another problem.
    """
    file = _checked(path)
    matches = []
    if problem is not None:
        # Here, since loading pandas and scipy takes far longer than checking a small proof.
        from cvxbirl.files.folder import load
        from cvxbirl.model.problem import Problem
        from cvxbirl.proofs.matching import compare

        matches = compare(file, problem if isinstance(problem, Problem) else load(problem), path)
    witness = file["witness"] and tuple(file["witness"])
    exact = file["exact_value"]
    return Claim(
        verdict=file["verdict"],
        regret_lower=_bound(file["regret_lower"], -math.inf),
        regret_upper=_bound(file["regret_upper"], math.inf),
        value_lower=_bound(file["value_lower"], -math.inf),
        value_upper=_bound(file["value_upper"], math.inf),
        exact_value=exact and Fraction(*map(checker.hexadecimal, exact)),
        witness=witness,
        radius=_float(file["radius"]),
        tolerance=_float(file["tolerance"]),
        relative_tolerance=_float(file["relative_tolerance"]),
        intervals=file["within"] is not None,
        from_initial=file["initial"] is not None,
        endless=file["endless"],
        witness_labels=witness and (file["states"][witness[0]], file["actions"][witness[1]]),
        matches=tuple(matches),
    )


def _checked(path: PathLike) -> dict[str, Any]:
    """The file's contents, once the checker has accepted them."""
    collecting = gc.isenabled()
    gc.disable()  # the file is millions of small lists with no cycle, scanned again and again
    try:
        return checker.check_file(Path(path))
    except checker.Invalid as error:
        raise InvalidCertificateError(f"{path} does not prove its claim: {error}.") from None
    except checker.Unreadable as error:
        message = f"{path} is not a readable certificate ({error}). Certify again."
        raise InputError(message) from None
    finally:
        if collecting:
            gc.enable()


def _float(text: str | None) -> float | None:
    if text in (checker.INFINITE, checker.RUINOUS):
        return float(text)
    largest = Fraction(10**308)  # the file allows numbers that no float can hold
    return None if text is None else float(max(min(Fraction(text), largest), -largest))


def _bound(text: str | None, absent: float) -> float:
    bound = _float(text)
    return absent if bound is None else bound
