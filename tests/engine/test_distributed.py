"""Several gloo ranks against one process. The scenarios are in the workers."""

import pytest

from . import distributed_worker, matrices_worker, sharing_worker
from .ranks import check, launch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(distributed_worker, 2, folder)
    return folder


@pytest.fixture(scope="module")
def of_matrices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrices")
    for ranks in (2, 4):  # the four resume what the two have saved
        launch(matrices_worker, ranks, folder)
    return folder


@pytest.fixture(scope="module")
def of_sharing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    for ranks in (2, 4):
        launch(sharing_worker, ranks, folder)
    return folder


@pytest.mark.parametrize("name", distributed_worker.SCENARIOS)
def test_on_both_ranks(outcomes, name):
    check(outcomes, name, 2)


@pytest.mark.parametrize("name", matrices_worker.SCENARIOS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_rules_that_need_whole_leaves(of_matrices, name, ranks):
    check(of_matrices, name, ranks)


@pytest.mark.parametrize("name", sharing_worker.SCENARIOS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_that_share_out_the_work(of_sharing, name, ranks):
    check(of_sharing, name, ranks)
