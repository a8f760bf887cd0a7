"""cvxpy, loaded on first use: it takes longer to import than many fits take without it."""

from importlib import import_module
from typing import Any


class _Cvxpy:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("cvxpy"), name)


cp: Any = _Cvxpy()
