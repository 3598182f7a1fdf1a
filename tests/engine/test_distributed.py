"""Several gloo ranks against one process. The scenarios are in the workers."""

import functools

import pytest

from . import distributed_worker, matrices_worker, sharing_worker
from .ranks import check, launch, selected

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


def on_two_and_four_ranks(scenarios):
    """Four ranks take a sample of what is repeated for each chain."""
    cases = [(name, 2) for name in scenarios]
    for name, scenario in scenarios.items():
        is_repeated = isinstance(scenario, functools.partial) and "resume" not in name
        cases.append(pytest.param(name, 4, marks=[pytest.mark.sampled(4)] * is_repeated))
    return pytest.mark.parametrize(("name", "ranks"), cases)


def _launched(worker, request, folder):
    for ranks in (2, 4):  # The four resume what the two have saved.
        names = {case["name"] for case in selected(request) if case.get("ranks", 2) >= ranks}
        if names:
            launch(worker, ranks, folder, names)
    return folder


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    return _launched(distributed_worker, request, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def of_matrices(request, tmp_path_factory):
    return _launched(matrices_worker, request, tmp_path_factory.mktemp("matrices"))


@pytest.fixture(scope="module")
def of_sharing(request, tmp_path_factory):
    return _launched(sharing_worker, request, tmp_path_factory.mktemp("sharing"))


@pytest.mark.parametrize("name", distributed_worker.SCENARIOS)
def test_on_both_ranks(outcomes, name):
    check(outcomes, name, 2)


@on_two_and_four_ranks(matrices_worker.SCENARIOS)
def test_rules_that_need_whole_leaves(of_matrices, name, ranks):
    check(of_matrices, name, ranks)


@on_two_and_four_ranks(sharing_worker.SCENARIOS)
def test_ranks_that_share_out_the_work(of_sharing, name, ranks):
    check(of_sharing, name, ranks)
