import subprocess
import sys

import pytest

psutil = pytest.importorskip("psutil")

PROGRAM = """
import os, time, joblib
from cvxbirl.numerics.workers import process_pool
def work():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(60)
process_pool(2)(joblib.delayed(work)() for _ in range(2))
"""


def test_busy_workers_end_when_their_parent_alone_is_killed():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
        try:
            parent.communicate(timeout=30)  # the pipe closes when the last of them has ended
        except subprocess.TimeoutExpired:
            for worker in workers:
                worker.kill()
            pytest.fail("the workers lived on")
