"""A step knows a role by the subclass for it."""

import pytest

import functorch_optim as fo


@pytest.mark.parametrize("base", [fo.Gate, fo.Ascent, fo.Comparison, fo.Rounding])
def test_a_plain_rule_may_not_set_a_role_that_has_a_subclass(base):
    with pytest.raises(TypeError, match=rf"make it a subclass of fo\.{base.__name__}"):
        type("own", (fo.Rule,), {"role": base.role})
    assert type("own", (base,), {"role": base.role})().role == base.role
