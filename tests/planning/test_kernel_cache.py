"""Compiled code still runs when its cache on disk is full or damaged."""

import errno
import runpy

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

SOURCE = "from cvxbirl.numerics.compiling import compiled\nkernel = compiled(lambda x: x + 1)\n"


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Makes the same kernel each time, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    (tmp_path / "one_kernel.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "one_kernel.py"), run_name=__name__)["kernel"]


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("length", [0, 40])
def test_a_damaged_cache_is_replaced(new_kernel, tmp_path, files, length):
    assert new_kernel()(2) == 3
    (path,) = tmp_path.rglob(files)
    path.write_bytes(path.read_bytes()[:length])
    assert new_kernel()(2) == 3
    later = new_kernel()
    assert later(2) == 3 and later.stats.cache_hits


def test_a_full_disk_costs_only_the_cache(new_kernel, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", full)
        assert new_kernel()(2) == 3
    assert new_kernel()(2.5) == 3.5
