"""The three tiers of tests: quick, slow, and exhaustive."""

import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--exhaustive", action="store_true", help="run every case of the tests that take a sample"
    )


def _is_outside_the_sample(item):
    """A case's own name decides, so a new case moves no other, and each test takes other rules."""
    marker = item.get_closest_marker("sampled")
    return marker is not None and zlib.crc32(item.name.encode()) % marker.args[0] != 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--exhaustive"):
        return
    left_out = set()
    for item in items:
        if _is_outside_the_sample(item):
            if item.get_closest_marker("slow"):
                left_out.add(item)
            item.add_marker("slow")
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
