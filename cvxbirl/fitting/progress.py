"""A status line for long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

QUIET_SECONDS = 2  # work that ends sooner shows no status line, unless one was asked for


@contextmanager
def progress_line(shown: bool | None) -> Iterator[Callable[[str], None]]:
    """A status line on standard error. By default it appears on a terminal, after two seconds."""
    begin = time.monotonic() + (0 if shown else QUIET_SECONDS)
    if shown is None:
        shown = sys.stderr is not None and sys.stderr.isatty()
    if not shown:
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
