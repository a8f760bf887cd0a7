import importlib

import pytest

import cvxbirl as cb


@pytest.mark.parametrize("name", ["likelihoods", "methods", "plots", "priors", "worlds"])
def test_a_public_module_can_be_imported_by_its_name(name):
    module = importlib.import_module(f"cvxbirl.{name}")
    assert module is getattr(cb, name)
    assert all(hasattr(module, each) for each in module.__all__)


def test_every_public_name_loads():
    assert all(getattr(cb, name) is not None for name in dir(cb))
