"""The names that docstring examples may use without importing them."""

import dataclasses

import optree
import pytest
import torch

import functorch_optim as fo


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(fo=fo, torch=torch, optree=optree, dataclasses=dataclasses)
