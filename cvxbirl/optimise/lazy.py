"""cvxpy, loaded on first use: it takes longer to import than many fits take without it.

Annotations that name its types need `from __future__ import annotations`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["cp"]


class _Cvxpy:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("cvxpy"), name)


if TYPE_CHECKING:
    import cvxpy as cp
else:
    cp = _Cvxpy()
