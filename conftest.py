"""The three tiers of tests: quick, slow, and exhaustive."""

import functools
import subprocess
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--exhaustive", action="store_true", help="run every case of the tests that take a sample"
    )
    parser.addoption("--sample", type=int, help="the slow tests' sample, in place of the commit's")


@functools.cache
def _draw(config):
    """The commit's hash decides, so that each commit runs another sample of the slow cases."""
    if config.getoption("--sample") is not None:
        return config.getoption("--sample")
    head = subprocess.run(
        "git rev-parse HEAD", shell=True, cwd=config.rootpath, capture_output=True
    )
    return zlib.crc32(head.stdout)


def pytest_report_header(config):
    return f"slow tests: --sample={_draw(config)}"


def _is_outside_the_sample(item):
    """A case's own name decides, so a new case moves no other, and each test takes other rules.

    The quick tier keeps its sample, because the slow tier runs the rest of those cases anyway.
    """
    marker = item.get_closest_marker("sampled")
    draw = _draw(item.config) if item.get_closest_marker("slow") else 0
    return marker is not None and (zlib.crc32(item.name.encode()) + draw) % marker.args[0] != 0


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
