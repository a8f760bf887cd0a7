"""The record that an optimiser keeps of its work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cvxbirl.numerics.arrays import Array


@dataclass(eq=False)
class Trace:
    """Counts iterations, reports them, and keeps the points that were accepted."""

    max_iterations: int = 1000  # for each start
    report: Callable[[str], None] = lambda text: None
    iterations: int = 0
    reached_limit: bool = False
    path: list[Array] = field(default_factory=list)

    def allowance(self) -> Iterator[int]:
        """The iterations that one start may take. Running through them all is recorded."""
        yield from range(self.max_iterations)
        self.reached_limit = True

    def tick(self, value: float, gap: float) -> None:
        """Count one iteration, and report it."""
        self.iterations += 1
        self.report(f"iteration {self.iterations}: objective {value:.8g}, gap {gap:.1e}")
