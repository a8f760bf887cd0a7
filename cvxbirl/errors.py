"""The exceptions. Each message names the place, the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class CvxbirlError(Exception):
    """The base of every error that cvxbirl raises on purpose."""


class InputError(CvxbirlError, ValueError):
    """A model, file or argument cannot be used."""


class UnboundedError(InputError):
    """Values are infinite at discount 1.

    `loop`, when known, is the share of time that a gaining loop spends on each pair, (S*A,).
    """

    def __init__(self, message: str, loop: Any = None) -> None:
        super().__init__(message)
        self.loop = loop


class UnexplainedError(InputError):
    """No weights that the prior allows can explain the expert."""


class InvalidCertificateError(InputError):
    """A certificate does not prove its claim, or is about another problem."""


class SolverError(CvxbirlError, RuntimeError):
    """No solver gave an answer that passed its check."""


class ConvergenceError(SolverError):
    """An optimiser stopped short. `best` is a `Fit` at the best point found."""

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best = best


class SamplingError(ConvergenceError):
    """Posterior draws failed their checks. They are `draws`, for finding out why."""

    @property
    def draws(self) -> Any:
        return self.best


class OutOfMemoryError(CvxbirlError, MemoryError):
    """The input is within every limit, but this machine has too little memory for it."""


@contextmanager
def needs_memory(task: str, parts: str) -> Iterator[None]:
    """Mark a public function, so that a lack of memory names its task and the parts to reduce.

    Where one such function calls another, the outer one speaks, since the user called it.
    """
    try:
        yield
    except MemoryError as error:
        cause = error.__cause__ if isinstance(error, OutOfMemoryError) else error
        detail = f" ({str(cause).rstrip('.')})" if cause and str(cause) else ""
        raise OutOfMemoryError(
            f"There is not enough memory for {task}{detail}. Use fewer {parts}, or a machine "
            "with more memory."
        ) from cause
