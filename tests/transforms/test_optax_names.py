"""What the manual and the errors tell those who come from Optax, against Optax's signatures."""

import inspect
import re

import optax
import pytest

import functorch_optim as fo

from ..test_docs import ROOT

MODULES = optax.contrib, optax.schedules, optax.transforms, optax


def _optax_names():
    """Its public functions and wrappers. The types of their states and arguments are not meant."""
    names = set()
    for module in MODULES:
        for name in [name for name in dir(module) if name[0].islower() or name == "MultiSteps"]:
            value = getattr(module, name)
            if callable(value) and not inspect.ismodule(value) and "losses" not in value.__module__:
                names.add(name)
    return names


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_manual_has_a_row_for_every_name_of_optaxs():
    assert optax.__version__ == "0.2.9"
    text = (ROOT / "docs/reference/optax.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?) \| (.+) \|$", text, re.M)
    listed = [name for names, _ in rows for name in re.findall(r"`(\w+)`", names)]
    assert sorted(listed) == sorted(_optax_names())
    for names, here in rows:
        own = names if here.startswith("the same") else ""
        for name in [*re.findall(r"`(\w+)`", own), *re.findall(r"\bfo\.(\w+)", here)]:
            assert hasattr(fo, name), name


# For each keyword of Optax, ours that may stand for it. A number is a place in a tuple.
RENAMED = {
    "learning_rate": [("lr",)],
    "b1": [("betas", 0), ("momentum",)],
    "b2": [("betas", 1)],
    "b3": [("betas", 2)],
    "beta": [("momentum",)],
    "decay": [("alpha",)],
    "ns_coeffs": [("ns_coefficients",)],
    "use_clipping": [("clip",)],
    "eta_minus": [("etas", 0)],
    "eta_plus": [("etas", 1)],
    "min_step_size": [("step_sizes", 0)],
    "max_step_size": [("step_sizes", 1)],
    "clipping_threshold": [("d",)],
    "weight_decay_rate": [("weight_decay",)],
}


def _defaults(function):
    parameters = inspect.signature(function).parameters.items()
    return {name: own.default for name, own in parameters if own.default is not own.empty}


def _pairs(name):
    """Each keyword of Optax that has a default on both sides, with ours and with its own."""
    ours = _defaults(getattr(fo, name))
    theirs = next(getattr(module, name) for module in MODULES if hasattr(module, name))
    for keyword, default in _defaults(theirs).items():
        for key, *place in [(keyword,), *RENAMED.get(keyword, ())]:
            if key in ours:
                yield keyword, ours[key][place[0]] if place else ours[key], default
                break


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_manual_lists_just_the_defaults_that_differ():
    differing = {
        (name, keyword, repr(ours), repr(theirs))
        for name in _optax_names() & set(fo.__all__)
        for keyword, ours, theirs in _pairs(name)
        # `None` and `True` switch something off or on, as 0 and a missing mask do here.
        if type(theirs) in (bool, int, float, tuple) and "mask" not in keyword and ours != theirs
    }
    text = (ROOT / "docs/from-optax.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*`) \| `(\w+)` \| `(.+)` \| `(.+)` \|$", text, re.M)
    listed = {(name, *rest) for names, *rest in rows for name in re.findall(r"\w+", names)}
    assert listed == differing


@pytest.mark.parametrize(
    ("build", "keyword", "ours"),
    [
        (fo.adamw, "learning_rate", "lr="),
        (fo.lion, "b1", r"betas=\(b1, b2\)"),
        (fo.adan, "b2", r"betas=\(b1, b2, b3\)"),
        (fo.scale_by_adam, "b2", "betas="),
        (fo.scale_by_learning_rate, "learning_rate", "lr="),
        (fo.schedule_free_sgd, "b1", "momentum="),
        (fo.rmsprop, "decay", "alpha="),
        (fo.add_noise, "key", "seed="),
    ],
)
def test_a_keyword_of_optaxs_is_answered_with_ours(build, keyword, ours):
    with pytest.raises(TypeError, match=f"^{build.__name__} takes {ours}.* Optax's {keyword}="):
        build(**{keyword: 0.5})


def test_each_function_with_another_name_for_the_rate_says_so():
    functions = filter(inspect.isfunction, map(vars(fo).get, fo.__all__))
    with_a_rate = [build for build in functions if "lr" in inspect.signature(build).parameters]
    assert len(with_a_rate) > 30
    for build in with_a_rate:
        with pytest.raises(TypeError, match="takes lr= in place of Optax's learning_rate="):
            build(learning_rate=0.5)
