"""Warnings ignored or raised in one thread, while every other thread's show as before.

`warnings.catch_warnings` swaps the filters of the whole process, so two threads that overlap
restore each other's, and can leave all warnings off. Here a filter stays while any thread needs
it, and its category matches a warning only in a thread that asked.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Literal

_rule: ContextVar[tuple[type, type[Warning]] | None] = ContextVar("rule", default=None)
_running: Counter[str] = Counter()  # blocks in all threads, by their action
_lock = threading.Lock()


class _AsThisThreadAsks(type):
    def __subclasscheck__(cls, category: type) -> bool:
        rule = _rule.get()
        return rule is not None and rule[0] is cls and issubclass(category, rule[1])


class _Ignored(Warning, metaclass=_AsThisThreadAsks):
    """Stands for the category that the current thread ignores."""


class _Raised(Warning, metaclass=_AsThisThreadAsks):
    """Stands for the category that the current thread raises."""


@contextmanager
def thread_warnings(
    action: Literal["ignore", "error"], category: type[Warning] = Warning
) -> Iterator[None]:
    """Ignore or raise the warnings of this category that this thread gives within the block.

    Of nested blocks, only the innermost counts.
    """
    stand_in = _Ignored if action == "ignore" else _Raised
    entry = (action, None, stand_in, None, 0)
    with _lock:
        if entry not in warnings.filters:
            warnings.simplefilter(action, stand_in)
        _running[action] += 1
    token = _rule.set((stand_in, category))
    try:
        yield
    finally:
        _rule.reset(token)
        with _lock:
            _running[action] -= 1
            if not _running[action]:
                with suppress(ValueError):  # another thread may have replaced the filters
                    warnings.filters.remove(entry)  # type: ignore[attr-defined]
