"""The option for slow tests, and the names that docstring examples use without importing them."""

import dataclasses

import optree
import pytest
import torch

import functorch_optim as fo


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "compiled" in item.name:  # the C++ compiler takes seconds for each kernel
            item.add_marker(pytest.mark.slow)
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(fo=fo, torch=torch, optree=optree, dataclasses=dataclasses)
