"""Sparse Cholesky factors, against LAPACK's dense solve."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cvxbirl.numerics.cholesky import WIDEST, Cholesky


@settings(max_examples=40, deadline=None, derandomize=True)
@given(size=st.integers(1, 150), links=st.floats(0, 4), seed=st.integers(0, 1000))
@example(size=2 * WIDEST + 50, links=30, seed=0)
def test_one_analysis_solves_each_matrix_with_its_pattern(size, links, seed):
    rng = np.random.default_rng(seed)
    pattern = np.triu(rng.random((size, size)) < links / size, 1)
    upper = sp.csr_array(pattern | np.eye(size, dtype=bool))
    analysis = Cholesky(upper)
    for _ in range(2):
        matrix = pattern * rng.standard_normal((size, size))
        matrix += matrix.T
        matrix += np.diag(0.01 + np.abs(matrix).sum(axis=1))
        right = rng.standard_normal(size)
        solution = analysis.factor(matrix[upper.nonzero()])(right)
        np.testing.assert_allclose(solution, np.linalg.solve(matrix, right), atol=1e-9)


def test_an_indefinite_matrix_is_refused():
    upper = sp.csr_array([[1.0, 2.0], [0.0, 1.0]])
    with pytest.raises(np.linalg.LinAlgError):
        Cholesky(upper).factor(upper.data)
