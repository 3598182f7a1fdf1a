"""What `help` and an editor show of each public name."""

import inspect

import pytest

import functorch_optim as fo

DEFINED = [
    name
    for name in fo.__all__
    if inspect.isclass(getattr(fo, name)) or inspect.isfunction(getattr(fo, name))
]


def test_the_source_of_each_public_class_and_function_can_be_read():
    assert len(DEFINED) > 100
    for name in DEFINED:
        assert getattr(fo, name).__name__ in inspect.getsource(getattr(fo, name)), name


@pytest.mark.parametrize("name", ["adam", "adamw", "scale_by_adam", "sgd", "muon", "masked"])
def test_a_signature_names_its_aliases_and_does_not_expand_them(name):
    for parameter in inspect.signature(getattr(fo, name)).parameters.values():
        assert len(str(parameter)) < 80, parameter
