"""Pictures. Each function draws on the axes given, or on a new figure, and returns the figure."""

from importlib.util import find_spec

from cvxbirl.errors import InputError

if find_spec("matplotlib") is None:
    raise InputError('Plots need matplotlib. Install the extra: pip install ".[plot]"')
