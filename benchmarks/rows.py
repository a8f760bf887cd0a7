"""A row of a benchmark table: its draws run in a process of their own, under a time limit."""

import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from statistics import median

DRAWS = 5


@dataclass(frozen=True)
class Row:
    """`work(*arguments, rng=seed)` measures one draw of a problem, and returns named figures."""

    work: Callable[..., dict]
    arguments: tuple
    label: str = field(compare=False)
    draws: int = DRAWS
    alone: bool = False  # a process for each draw, so that each has a peak memory of its own


@cache  # a row that stands in two tables is measured once
def measure(row, limit):
    """The figures of each draw that ended within `limit` seconds in all, and what went wrong."""
    draws, deadline = [], time.monotonic() + limit
    batches = [[seed] for seed in range(row.draws)] if row.alone else [range(row.draws)]
    for seeds in batches:
        for result in _results(row, seeds, deadline):
            if isinstance(result, str):
                return draws, result
            draws.append(result)
    return draws, ""


def cells(row, draws, failure):
    """The text under each heading."""
    names = dict.fromkeys(name for draw in draws for name in draw)
    figures = {name: _cell(name, [draw[name] for draw in draws if name in draw]) for name in names}
    count = f"{len(draws)} of {row.draws}: {failure}" if failure else str(row.draws)
    return figures | {"draws": count}


def table(title, lines):
    """Markdown, from the cells under each row's label. Empty columns are left out."""
    names = dict.fromkeys(name for line in lines.values() for name in line if line[name])
    names = sorted(names, key=lambda name: name == "draws")
    body = [[label, *(line.get(name, "") for name in names)] for label, line in lines.items()]
    rows = [[title, *names], ["---"] * (len(names) + 1), *body]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _results(row, seeds, deadline):
    """Each draw's figures as they come, or the reason that there are no more."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(row, seeds, sender))
    process.start()
    sender.close()
    try:
        for _ in seeds:
            in_time = receiver.poll(max(deadline - time.monotonic(), 0))
            yield receiver.recv() if in_time else "past the time limit"
    except EOFError:
        process.join()
        yield f"the process died with status {process.exitcode}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have made its group yet
        process.join()


def _serve(row, seeds, sender):
    os.setpgrp()  # so that a peer that it starts is stopped with it
    try:
        for seed in seeds:
            sender.send(row.work(*row.arguments, rng=seed))
            gc.collect()
    except Exception as error:
        traceback.print_exc()
        sender.send(f"failed with {type(error).__name__}")


def _cell(name, values):
    """The median and the range. A name that begins with "largest" takes the largest."""
    if isinstance(values[0], str):
        return ", ".join(dict.fromkeys(values))
    if name.startswith("largest"):
        return _number(max(values))
    middle, low, high = map(_number, (median(values), min(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
