"""A subclass for a role, and a plain `Rule` that sets `role`, are the same to a step."""

import pytest

import functorch_optim as fo

from ..support import EAGER_FORMS, close, random_params, trained

HOOKS = {
    fo.Gate: {
        "init_tree_scalars": lambda self: {"seen": 0},
        "scalars": lambda self, s: {"seen": s.seen + 1, "open": s.seen % 2},
        "update_leaf": lambda self, grad, state, param, s: (grad, {}),
    },
    fo.Ascent: {"update_leaf": lambda self, grad, state, param, s: (0.1 * grad, {})},
    fo.Comparison: {
        "update_leaf": lambda self, grad, state, param, s: (grad + state["incoming"], {})
    },
    fo.Rounding: {
        "update_leaf": lambda self, grad, state, param, s: ((param + grad).round() - param, {})
    },
}
CHAINS = {
    fo.Gate: lambda rule: fo.gated(fo.adam(0.1), rule),
    fo.Ascent: lambda rule: fo.chain(rule, fo.adam(0.1)),
    fo.Comparison: lambda rule: fo.chain(fo.compared(fo.trace(0.9), rule), fo.adam(0.1)),
    fo.Rounding: lambda rule: fo.chain(fo.adam(0.1), rule),
}


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("base", HOOKS)
def test_a_plain_rule_may_set_its_role(base, form):
    subclass = type("own", (base,), dict(HOOKS[base]))
    plain = type("own", (fo.Rule,), {**HOOKS[base], "role": base.role, "raw_param": base.raw_param})
    expected = trained("pure", CHAINS[base](subclass()), random_params())
    for cls in (subclass, plain):
        close(trained(form, CHAINS[base](cls()), random_params()), expected)
    with pytest.raises(AssertionError):
        close(trained(form, fo.adam(0.1), random_params()), expected)
