import os
import platform
import subprocess
import sys

import pytest

# `verify` with a stand-in for the check itself, so that no numerical library has to load.
PROGRAM = """
import ctypes, sys
import cvxbirl
from cvxbirl.cli.app import main
from cvxbirl.errors import *
def verify(*_):
    {}
    return type("Claim", (), dict(describe=lambda *_: "optimal"))()
cvxbirl.verify = verify
sys.argv[1:] = ["verify", "proof.json"]
main()
"""


def run(body, unbuffered="", **streams):
    return subprocess.run(
        [sys.executable, "-c", PROGRAM.format(body)],
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    )


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("pass", 0, ""),
        ("raise InvalidCertificateError('forged')", 1, "forged"),
        ("raise MemoryError", 4, "not enough memory"),
        ("raise ImportError('failed to map segment')", 4, "A library failed"),
        ("raise OSError('could not load libllvmlite.so')", 4, "A library failed"),
        ("raise OSError(12, 'Cannot allocate memory')", 4, "not enough memory"),
        ("raise KeyboardInterrupt", 130, "Interrupted"),
        ("raise EOFError", 4, "crashed"),
        ("sys.exit(1)", 4, "crashed"),
        ("sys.exit('gave up')", 4, "crashed"),
        ("1 / 0", 4, "ZeroDivisionError"),
    ],
)
def test_only_a_verdict_gives_status_1(body, status, message):
    done = run(body)
    assert done.returncode == status and message in done.stderr
    assert ("Traceback" in done.stderr) == ("crashed" in done.stderr)


@pytest.mark.parametrize(
    ("system", "name", "status"),
    [("win32", None, 141), ("win32", "a?.json", 2), ("linux", None, 2)],
)
def test_on_windows_a_closed_pipe_is_an_invalid_argument(system, name, status):
    done = run(f"sys.platform = {system!r}; raise OSError(22, 'Invalid argument', {name!r})")
    assert done.returncode == status and bool(done.stderr) == (status == 2)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_native_library_that_gives_up_does_not_give_status_1():
    done = run("ctypes.CDLL(None).exit(1)")
    assert done.returncode == 4 and "memory" in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_cannot_be_written_is_no_verdict(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        done = run("pass", unbuffered, stdout=closed)
        assert (done.returncode, done.stderr) == (141, "")
        done = run("pass", unbuffered, stdout=full)
        assert done.returncode == 2 and "No space" in done.stderr and "Traceback" not in done.stderr
        assert run("raise InputError('typo')", unbuffered, stderr=full).returncode == 2
