"""Inductor's GPU code, without a GPU: run in Triton's interpreter, and built for an H100."""

import json
import os
import subprocess
import sys

import pytest

from ..catalogue import covering, decomposes
from ..test_docs import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only"),
]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        everything = metafunc.config.getoption("--exhaustive")
        names = ["headline", "int8", "bfloat16", *[n for n in covering() if not decomposes(n)]]
        metafunc.parametrize("name", names if everything else ["sample"])


@pytest.fixture
def run(tmp_path_factory):
    # The interpreter's kernels must stay out of the cache that real ones use.
    cache = str(tmp_path_factory.getbasetemp() / "kernels")
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}

    def run(module, *arguments, given=None):
        command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
        printed = subprocess.check_output(
            command, input=json.dumps(given).encode(), env=env, cwd=ROOT
        )
        return json.loads(printed)

    return run


def test_the_triton_code_equals_the_pure_update_and_builds(name, run):
    kernels = run("worker", "against_the_pure_update", name)
    accesses = run("build", given=kernels)
    assert kernels and all(any(each.startswith("st.") for each in own) for own in accesses)


def test_clip_and_adamw_on_gpt2_take_few_launches_with_wide_accesses(run):
    found = run("worker", "launches_on_gpt2")
    generated = found["generated"]
    # Only on a CPU does Inductor read a 0-d operand back, and not split a long sum in two.
    others = [name for name in found["others"] if name != "_local_scalar_dense"]
    scalars_one_by_one, split_sum = 2, 1
    assert len(generated) + len(others) + scalars_one_by_one + split_sum <= 30
    files = [kernel["file"] for kernel in generated]
    repeated = {k["file"]: k for k in generated if files.count(k["file"]) > 1}
    # Timing could choose another order of summation on each rank, and replicas would drift apart.
    sums = [k for k in generated if k["name"].startswith(("triton_red", "triton_per"))]
    assert sums and {kernel["tuned_among"] for kernel in sums} == {1}
    measuring, stepping = run("build", given=list(repeated.values()))
    assert any(each.endswith("v4.b32") for each in measuring)
    assert [each for each in stepping if each.startswith("st.")] == ["st.global.v4.b32"]
    assert "ld.global.v4.b32" in stepping
