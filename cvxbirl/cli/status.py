"""Exit statuses. Scripts read 1 as a verdict, so no accident may end the process with it.

Python exits with 1 after a crash, Typer and Rich after a closed pipe, and OpenBLAS when it runs
out of memory.
"""

import ctypes
import errno
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import typer

REFUTED = 1
BAD_INPUT = 2
UNDECIDED = 3
FAILED = 4
INTERRUPTED = 130  # as a shell reports SIGINT
CLOSED_PIPE = 141  # and SIGPIPE

OUT_OF_MEMORY = (
    "There is not enough memory for this problem. Close other programs, use a machine with more, "
    "or make the model smaller."
)


def status_of(program: Callable[[], object]) -> int:
    """Run a Typer program to the last byte of its output, and give its exit status."""
    try:
        with _guarding_against_native_exit():
            status = _chosen_status(program)
        if sys.stdout:
            sys.stdout.flush()
    except BaseException as error:
        status = _report(error)
    _drop_unwritten_output()
    return status


def is_about_a_file(error: OSError) -> bool:
    """A library that fails to load raises one with no number."""
    return error.errno not in (None, errno.ENOMEM) and not _is_closed_pipe(error)


def _is_closed_pipe(error: OSError) -> bool:
    """On Windows it is EINVAL. So is a bad name for a file, but that error holds the name."""
    is_nameless = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_nameless)


def _chosen_status(program: Callable[[], object]) -> int:
    """The status that a command chose. What a library turned into status 1 is raised again."""
    try:
        program()
    except SystemExit as stop:
        status = stop.code or 0
        cause = stop.__context__
        if status == INTERRUPTED:
            raise KeyboardInterrupt from None
        if isinstance(status, int) and (status != REFUTED or isinstance(cause, typer.Exit)):
            return status
        raise (cause or stop) from None
    return 0


def _report(error: BaseException) -> int:
    """Say what stopped the command, and return its exit status."""
    match error:
        case OSError() if _is_closed_pipe(error):
            return CLOSED_PIPE
        case KeyboardInterrupt():
            _tell("Interrupted.")
            return INTERRUPTED
        case MemoryError() | OSError(errno=errno.ENOMEM):
            _tell(f"error: {OUT_OF_MEMORY}")
        case OSError() if is_about_a_file(error):
            _tell(f"error: Cannot read or write: {error}.")
            return BAD_INPUT
        case ImportError() | OSError(errno=None):
            _tell(f"error: A library failed: {error}. Free some memory, or install it again.")
        case _:
            with suppress(Exception):
                traceback.print_exception(error)
            _tell("error: cvxbirl crashed. Please report it, with the lines above.")
    return FAILED


def _tell(message: str) -> None:
    with suppress(Exception):  # standard error may be closed or full as well
        print(message, file=sys.stderr)


def _drop_unwritten_output() -> None:
    """Or Python would try to write it again on leaving, and replace the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _guarding_against_native_exit() -> Iterator[None]:
    """While this runs, a library that calls C's `exit` ends the process with FAILED.

    It needs glibc, where an exit handler can be taken off again by its owner's address.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "gnu_get_libc_version"):
        yield
        return
    running = True

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def on_exit(_: int | None) -> None:
        if running:
            _tell("error: A numerical library stopped the program, usually for lack of memory.")
            os._exit(FAILED)

    libc["__cxa_atexit"](on_exit, None, on_exit)
    try:
        yield
    finally:
        running = False
        libc["__cxa_finalize"](on_exit)
