"""A zero-sum game whose rows are found one at a time. Each solve starts from the last basis.

    minimise over q  the greatest row·q,   subject to   Σq = 1,   low <= q <= high,   ray·q <= 0.

The multipliers mix the rows, and add amounts of the rays. Neither is checked here.
"""

import highspy
import numpy as np

from cvxbirl.numerics.arrays import Array

# Near what a double allows, for payoffs of unit size.
_OPTIONS: dict[str, bool | float] = {
    "output_flag": False,
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "small_matrix_value": 1e-12,
}


class Game:
    """The game on so many columns, with no rows yet."""

    def __init__(self, size: int, low: float, high: float) -> None:
        self._highs = highspy.Highs()
        for name, value in _OPTIONS.items():
            self._highs.setOptionValue(name, value)
        self._highs.addVars(size, np.full(size, low), np.full(size, high))
        self._highs.addVar(-np.inf, np.inf)  # the greatest row·q
        self._highs.changeColCost(size, 1)
        self._columns = np.arange(size + 1, dtype=np.int32)
        self._highs.addRow(1, 1, size, self._columns[:-1], np.ones(size))

    def add(self, payoffs: Array, is_ray: bool = False) -> None:
        """Add a row or a ray."""
        entries = np.append(payoffs, 0 if is_ray else -1)
        self._highs.addRow(-np.inf, 0, len(entries), self._columns, entries)

    def solve(self) -> tuple[Array, Array] | None:
        """The solver's q, and its amount of each row and ray in turn. None if it found none."""
        for _ in ("from the last basis", "afresh"):
            self._highs.run()
            if self._highs.getModelStatus() == highspy.HighsModelStatus.kOptimal:
                solution = self._highs.getSolution()
                return np.array(solution.col_value[:-1]), np.negative(solution.row_dual[1:]).clip(0)
            self._highs.clearSolver()
        return None
