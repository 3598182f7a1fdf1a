"""The option for slow tests, and the names that docstring examples use without importing them."""

import dataclasses

import optree
import pytest
import torch

import functorch_optim as fo


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(fo=fo, torch=torch, optree=optree, dataclasses=dataclasses)
