"""The two promises, against what each release recorded: programs keep working, and saves open."""

import functools
import json
import lzma
import pickle
import pkgutil
import re

import optree
import pytest

import functorch_optim as fo

from ..support import Run, cloned, close, same_values
from .cases import (
    CHAINS,
    CLASSES,
    NAMEDTUPLE_CHAIN,
    WITH_A_LOSS,
    Layer,
    namedtuple_steps,
    optimizer_of_a_class,
    optimizer_with_a_loss,
    steps_with_a_loss,
)
from .record import DATA, STEPS, parameters

RELEASES = ["ec0e725", "4b2f92f", "6bd563d"]
# The only results that may differ from a release. docs/upgrading.md names each of them.
CORRECTED_CHAINS = {"ec0e725": {"adan", "adan, scheduled and decayed", "decay before adan"}}

CHANGED_CALLS = {"functorch_optim.Updater.apply"}
NEW_CLASSES = {"Adam8bit"}  # No release has them yet.


@functools.cache
def record(release):
    with lzma.open(DATA / f"{release}.runs.pickle.xz") as file:
        return pickle.load(file)


RUNS = [(release, name) for release in RELEASES for name in record(release)["chains"]]
each_run = pytest.mark.parametrize(("release", "name"), RUNS)
each_release = pytest.mark.parametrize("release", RELEASES)


def _check_end(release, name, params):
    end = record(release)["chains"][name]["end"]
    if name in CORRECTED_CHAINS.get(release, ()):
        assert all(w.isfinite().all() for w in params.values())
        with pytest.raises(AssertionError):
            close(params, end)
    else:
        close(params, end)


def test_all_releases_are_recorded():
    assert [len(record(release)["chains"]) for release in RELEASES] == [92, 121, 135]


NEW_FIELDS = ", partial_derivative=False|trust_names=False"


def _is_a_plain_rules_role(name):
    """Each rule had these two, so that it could set a role without the subclass for it."""
    owner, _, member = name.rpartition(".")
    base = {"ascent_due": fo.Ascent, "gate_clock": fo.Gate}.get(member)
    return base is not None and not issubclass(pkgutil.resolve_name(owner), base)


def test_every_call_of_the_last_release_still_binds_in_the_same_way():
    for name, then in json.loads((DATA / f"{RELEASES[-1]}.signatures.json").read_text()).items():
        if name in CHANGED_CALLS or _is_a_plain_rules_role(name):
            continue
        now = parameters(pkgutil.resolve_name(name))
        if then is None:
            continue
        positional = [[p[:2] for p in side if "POSITIONAL" in p[1]] for side in (then, now)]
        assert positional[0] == positional[1][: len(positional[0])], name
        defaults = {key: default for key, _, default in now}
        for key, _, default in [p for p in then if p[1] != "VAR_KEYWORD"]:
            found = defaults.pop(key)
            # A default that is a dataclass shows the fields that it has gained.
            assert default in (None, found and re.sub(NEW_FIELDS, "", found)), (name, key)
        kinds = [{kind for _, kind, _ in side} for side in (then, now)]
        if "VAR_KEYWORD" in kinds[0] - kinds[1]:  # A class now names what it passed to Optimizer.
            assert ".optim." in name
            assert {"compile", "module", "replicas"} <= set(defaults), name
        added = [p for p in now if p[0] in defaults and not p[1].startswith("VAR_")]
        assert all(default is not None for _, _, default in added), name


@each_run
@pytest.mark.sampled(4)
def test_a_run_gives_the_released_weights(release, name):
    saved, tx = record(release)["chains"][name], CHAINS[name]
    for form in ("adapter", "step", "pure"):
        run = Run(form, tx, saved["start"]).step(times=2 * STEPS)
        _check_end(release, name, run.params)
    if name not in CORRECTED_CHAINS.get(release, ()):
        close(fo.eval_params(tx, run.state, run.params), saved["evaluated"])


@each_run
@pytest.mark.parametrize("form", ["pure", "adapter"])
@pytest.mark.filterwarnings("ignore:The checkpoint sets eps_root")  # Adan's old default
@pytest.mark.sampled(4)
def test_a_checkpoint_opens_whole_and_continues(release, name, form):
    saved = record(release)["chains"][name]
    run = Run(form, CHAINS[name], saved["middle"]).load(saved[form], STEPS)
    same_values(run.checkpoint()["state"], saved[form]["state"])
    _check_end(release, name, run.step(times=STEPS).params)


@each_run
@pytest.mark.slow
def test_a_pickled_chain_step_and_optimizer_continue(release, name):
    saved = record(release)["chains"][name]
    tx = pickle.loads(saved["pickled chain"])
    step = Run("step", tx, saved["middle"]).load(saved["pure"], STEPS)
    step.in_place = pickle.loads(saved["pickled step"])
    adapter = Run("adapter", tx, saved["middle"])
    adapter.named, adapter.optimizer = pickle.loads(saved["pickled optimizer"])
    adapter.params, adapter.t = fo.detach(adapter.named), STEPS
    same_values(adapter.checkpoint()["state"], saved["adapter"]["state"])
    for run in (step, adapter):
        _check_end(release, name, run.step(times=STEPS).params)


@pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r in RELEASES for name in record(r).get("with a loss", ())]
)
def test_an_optimizer_with_a_closure_runs_loads_and_unpickles(release, name):
    saved = record(release)["with a loss"][name]
    fresh = optimizer_with_a_loss(name, WITH_A_LOSS[name][1])
    close(steps_with_a_loss(name, *fresh, 2 * STEPS), saved["end"])
    loaded = optimizer_with_a_loss(name, saved["middle"])
    loaded[1].load_state_dict(saved["checkpoint"])
    for named, optimizer in (loaded, pickle.loads(saved["pickle"])):
        same_values(optimizer.state_dict()["state"], saved["checkpoint"]["state"])
        close(steps_with_a_loss(name, named, optimizer, STEPS), saved["end"])


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in NEW_CLASSES])
@pytest.mark.sampled(2)
def test_an_optimizer_class_loads_and_unpickles(name):
    saved = record("6bd563d")["classes"][name]
    loaded = optimizer_of_a_class(name, saved["middle"])
    loaded[1].load_state_dict(saved["checkpoint"])
    for named, optimizer in (loaded, pickle.loads(saved["pickle"])):
        same_values(optimizer.state_dict()["state"], saved["checkpoint"]["state"])
        close(steps_with_a_loss(name, named, optimizer, STEPS), saved["end"])


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_pickled_description_prints(release):
    assert "scale_by_adam: fused" in str(pickle.loads(record(release)["description"]))


def test_pickled_results_open():
    results = pickle.loads(record("6bd563d")["results"])
    assert results["report"] == fo.LoadReport([], [])
    assert results["minimum"].params.item() == pytest.approx(2)


@each_release
def test_namedtuples_keep_their_positional_patterns_and_checkpoints(release):
    saved = record(release)["namedtuples"]
    start, middle = ([Layer(*saved[k][:2]), Layer(*saved[k][2:])] for k in ("start", "middle"))
    loaded = fo.load_state_dict(NAMEDTUPLE_CHAIN, saved["checkpoint"], middle)
    for arguments in [(start, NAMEDTUPLE_CHAIN.init(start), 2 * STEPS), (middle, loaded, STEPS)]:
        close(optree.tree_leaves(namedtuple_steps(*arguments)[0]), saved["end"])


@each_release
def test_a_pickled_updater_continues(release):
    saved = record(release)["updater"]
    updater = pickle.loads(saved["pickle"])
    model = updater.model
    updater.apply(lambda: model.weight.sin().sum() + model.bias.sin().sum())
    close(cloned(list(model.parameters())), saved["end"])


@each_release
def test_a_pickled_function_or_class_is_found(release):
    for name, saved in record(release)["pickled names"].items():
        assert pickle.loads(saved) is pkgutil.resolve_name(name)
