"""A status line for long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def progress_line(shown: bool | None) -> Iterator[Callable[[str], None]]:
    """A status line on standard error. By default it appears on a terminal, after two seconds."""
    begin = time.monotonic() + (0 if shown else 2)
    if not (sys.stderr is not None and sys.stderr.isatty() if shown is None else shown):
        yield lambda text: None
        return
    from rich.console import Console

    status = Console(stderr=True).status("")
    with ExitStack() as stack:

        def report(text: str) -> None:
            if time.monotonic() >= begin:
                status.update(text)
                status.start()

        stack.callback(status.stop)
        yield report
