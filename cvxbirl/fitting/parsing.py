"""Methods and priors written as text, for the command line and study files. Nothing is executed."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from cvxbirl import priors
from cvxbirl.errors import InputError
from cvxbirl.fitting.methods import METHODS, with_prior
from cvxbirl.likelihoods.base import Posterior
from cvxbirl.model.checks import MAX_MAGNITUDE
from cvxbirl.model.labels import choice
from cvxbirl.priors import Prior

PRIORS: dict[str, Callable[..., Prior]] = {
    "auto": priors.Auto,
    "fixed": priors.Fixed,
    "flat": priors.Flat,
    "box": priors.Box,
    "ball": priors.Ball,
    "simplex": priors.Simplex,
    "gaussian": priors.Gaussian,
    "laplace": priors.Laplace,
    "rewardnorm": priors.RewardNorm,
}
_WORDS = {"inf": float("inf"), "true": True, "false": False}


def build_method(name: str, prior: str | None = None, **parameters: Any) -> str | Posterior:
    """A named method, with other parameters or another prior if any are given."""
    name = choice(name, METHODS, "method")
    if prior is None and not parameters:
        return name
    posterior = call(METHODS[name], name, (), parameters)
    return posterior if prior is None else with_prior(posterior, parse_prior(prior))


def parse_prior(text: str) -> Prior:
    """Read text such as "gaussian(2) * box(0, inf)"."""
    try:
        source = re.sub("(?i)reward-norm", "rewardnorm", str(text).strip())
        return _prior(ast.parse(source, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise InputError(
            f'Cannot read the prior "{text}". Write it like "gaussian(2)", "laplace(1) * box(0, '
            'inf)" or "fixed({\'u-turn\': -20})".'
        ) from None


def parse_numbers(text: str, place: str) -> list[float]:
    """Read text such as "10, 2"."""
    try:
        return [float(word) for word in text.strip("[]() ").split(",")]
    except ValueError:
        raise InputError(f'{place}: cannot read "{text}". Write numbers like "10, 2.5".') from None


def call(function: Callable[..., Any], name: str, values: Any, keywords: Mapping[str, Any]) -> Any:
    """Call a function with a user's arguments, or say which ones it takes."""
    signature = inspect.signature(function)
    try:
        signature.bind(*values, **keywords)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no parameters"
        raise InputError(f"{name}: {error}. It takes {takes}.") from None
    return function(*values, **keywords)


def _prior(node: ast.expr) -> Prior:
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            return _prior(left) * _prior(right)
        case ast.Name():
            return _prior(ast.Call(node, [], []))
        case ast.Call(ast.Name(word), values, keywords):
            name = choice(word, PRIORS, "prior")
            named = {str(keyword.arg): _value(keyword.value) for keyword in keywords}
            if name == "fixed" and named and not values:  # fixed(u_turn=-20)
                return priors.Fixed(named)
            named = {key.lower(): value for key, value in named.items()}
            return call(PRIORS[name], name, [_value(value) for value in values], named)
    raise SyntaxError


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            if isinstance(number, int) and number > MAX_MAGNITUDE:
                raise InputError(
                    f"A number in the prior is past the limit of {MAX_MAGNITUDE:g}. Use a smaller "
                    "one, or inf."
                )
            return number
        case ast.Name(word) if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name() as operand):
            return -_value(operand)
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, items):
            return {_name(key): _value(item) for key, item in zip(keys, items)}
    raise SyntaxError


def _name(node: ast.expr | None) -> str:
    match node:
        case ast.Constant(str() | int() as name):
            return str(name)
    raise SyntaxError
