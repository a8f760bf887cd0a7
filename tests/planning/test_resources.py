"""Planning where memory or a writable folder is lacking."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import cvxbirl as cb
from cvxbirl.numerics import factor


def test_compiled_code_runs_where_no_cache_can_be_written(tmp_path):
    # Root ignores permissions, so plain files stand where numba would make its folders.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    script = tmp_path / "script.py"
    script.write_text(
        "from cvxbirl.numerics.compiling import compiled\nprint(compiled(lambda x: x + 1)(2))"
    )
    folders = ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    environment = os.environ | dict.fromkeys(folders, str(tmp_path / "home"))
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr


@pytest.mark.parametrize(
    "failure",
    [
        RuntimeError("SUPERLU_MALLOC fails for buf in intCalloc() at line 173"),
        SystemError("gstrf was called with invalid arguments"),
        MemoryError(),
    ],
)
def test_superlu_out_of_memory_is_not_called_singular(failure):
    def splu(*_, **__):
        raise failure

    with pytest.raises(MemoryError, match="5,000 equations"):
        factor.superlu(sp.eye_array(5000, format="csc"), "NATURAL", splu)


def test_a_singular_matrix_is_called_singular():
    with pytest.raises(cb.SolverError, match="singular"):
        factor.Factoriser()(sp.csr_array([[1.0, -1], [-1, 1]]))


def test_a_dense_row_leaves_the_factors_sparse_wherever_it_moves(monkeypatch):
    size, fills, superlu = 2000, [], factor.superlu

    def counting(*arguments):
        factors = superlu(*arguments)
        fills.append(factors.nnz)
        return factors

    monkeypatch.setattr(factor, "superlu", counting)
    factoriser, right = factor.Factoriser(), np.arange(1.0, size + 1)
    for restarting in (0, 700, size - 1):
        chain = sp.eye_array(size, format="csr")[np.roll(np.arange(size), -1)].tolil()
        chain[restarting] = 1 / size
        matrix = sp.eye_array(size, format="csr") - 0.9 * chain.tocsr()
        assert matrix @ factoriser(matrix)(right) == pytest.approx(right)
    assert max(fills) < 10 * size
