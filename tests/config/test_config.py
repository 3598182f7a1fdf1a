"""The native config."""

import copy
import inspect
import re
import sys

import pytest
import torch
import transformers
import yaml
from omegaconf import OmegaConf

import functorch_optim as fo
from functorch_optim import config
from functorch_optim.config import _registry, from_config

from ..catalogue import OPTIMIZERS
from ..support import close, torch_trained, trained
from ..wrappers.test_groups import PARAMS, by_hand, clip_each, layer_factor

HEADLINE = """
optimizer: {name: AdamW, lr: 3e-4, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1}
clip: {mode: norm, value: 1.0}
sam: {rho: 0.05}
no_decay: ["*.bias", "*norm*"]
"""


def built(text, **run):
    given = yaml.safe_load(text)
    before = copy.deepcopy(given)
    tx = from_config(given, **run)
    assert given == before
    return tx


@pytest.mark.parametrize("load", [yaml.safe_load, OmegaConf.create])
def test_the_headline_config(load):
    adamw = fo.adamw(3e-4, betas=(0.9, 0.95), weight_decay=0.1, mask=~fo.glob("*.bias", "*norm*"))
    assert from_config(load(HEADLINE)) == fo.chain(fo.clip_by_global_norm(1.0), fo.sam(0.05), adamw)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("AdamW", "adamw"),
        ("AdamW", "ADAMW"),
        ("AdamW", "' adam_w '"),
        ("3e-4", "'0.0003'"),
        ("3e-4", "3E-4"),
        ("lr:", "LR:"),
        ("optimizer:", "Optimizer:"),
        ("weight_decay", "weight-decay"),
        ("[0.9, 0.95]", "'(0.9, 0.95)'"),
        ("[0.9, 0.95]", "[9e-1, '.95']"),
        ("value: 1.0", "value: 1"),
        ("norm,", "Norm,"),
        ("mode: norm, ", ""),
        ("{rho: 0.05}", "{}"),
        ("{rho: 0.05}", "true"),
        ("{rho: 0.05}", "{rho: null}"),
        ("{rho: 0.05}", "{every: 1e0, adaptive: 'False'}"),
        ("clip:", "schedule:\ngroups: null\nclip:"),
    ],
)
def test_a_config_as_people_type_it_equals_the_clean_one(clean, typed):
    assert clean in HEADLINE
    assert built(HEADLINE.replace(clean, typed)) == built(HEADLINE)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("clip: {mode: value, value: 2}", fo.clip(2.0)),
        ("clip: {mode: AGC, value: 1e-2}", fo.adaptive_grad_clip(0.01)),
        ("sam: {name: ASAM, mask: 'h.*'}", fo.asam(mask=fo.glob("h.*"))),
        ("sam: {name: gsam, alpha: 0.3}", fo.gsam(alpha=0.3)),
        ("freeze: 'h.*'", fo.freeze(fo.glob("h.*"))),
        ("freeze: ['h.*']", fo.freeze(fo.glob("h.*"))),
        ("freeze: {regex: 'h{1,2}', optional: yes}", fo.freeze(fo.regex("h{1,2}", optional=True))),
        ("freeze: [a, {max_ndim: 1}]", fo.freeze(fo.glob("a") | ~fo.min_ndim(2))),
        (
            "freeze: {glob: [a, b], min_ndim: 2, exclude: c}",
            fo.freeze(fo.glob("a", "b") & fo.min_ndim(2) & ~fo.glob("c")),
        ),
    ],
)
def test_sections(text, expected):
    assert built(f"optimizer: sgd\n{text}") == fo.chain(expected, fo.sgd())


def test_sam_and_adadelta_keep_their_own_rho():
    assert built("{optimizer: adadelta, sam: {}}") == fo.chain(
        fo.named("sam", fo.sam()), fo.adadelta()
    )


def test_schedule_and_groups_match_hand_made_groups():
    tx = built(
        """
        optimizer: {name: adamw, lr: 1e-1, weight_decay: 0.2}
        clip: {value: 0.3}
        schedule: {name: WarmupCosineDecay, warmup_epochs: 0.5}
        groups:
          head: {match: "head.*", lr: 3e-1, betas: [0.5, 0.9]}
          bias: {match: {regex: bias$}, lr: {times: 2}, weight_decay: 0}
        """,
        epochs=2,
        steps_per_epoch=4,
    )

    def values(name):
        if name.startswith("head"):
            return {"lr": 0.3, "betas": (0.5, 0.9)}
        return {"lr": 0.2, "weight_decay": 0.0} if name.endswith("bias") else {}

    def reference(named):
        optimizer = by_hand(named, torch.optim.AdamW, values, lr=0.1, weight_decay=0.2)
        return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 2, 8)

    close(
        trained("adapter", tx, PARAMS),
        torch_trained(reference, PARAMS, before_step=clip_each(0.3, lambda name: True)),
    )


def test_freeze_and_layer_decay_match_hand_made_groups():
    tx = built(
        r"""
        optimizer: {name: adamw, lr: 0.1}
        no_decay: {max_ndim: 1}
        freeze: h.0.*
        layer_decay: {decay: 0.5, embeddings: embed.*, blocks: 'h\.(\d+)'}
        """
    )

    def reference(named):
        training = {name: p for name, p in named.items() if not name.startswith("h.0")}
        return by_hand(
            training,
            torch.optim.AdamW,
            lambda n: {"lr": 0.1 * layer_factor(n), "weight_decay": 0.01 * ("weight" in n)},
        )

    close(trained("adapter", tx, PARAMS), torch_trained(reference, PARAMS))


def test_parts_match_two_torch_optimizers():
    tx = built(
        """
        optimizer: {name: sgd, lr: 0.2, momentum: 0.9}
        schedule: {name: linear, transition_steps: 10}
        parts:
          - {name: head, match: head.*, optimizer: {name: rmsprop, lr: 1e-2}, clip: {value: 0.3}}
        """
    )

    def reference(named):
        head, rest = (
            [p for n, p in named.items() if n.startswith("head") == side] for side in (True, False)
        )
        optimizers = torch.optim.RMSprop(head, 1e-2), torch.optim.SGD(rest, 0.2, 0.9)
        return *optimizers, *[
            torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.0, 10) for o in optimizers
        ]

    close(
        trained("adapter", tx, PARAMS),
        torch_trained(reference, PARAMS, before_step=clip_each(0.3, lambda name: "head" in name)),
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_is_reachable_with_every_argument_as_text(name):
    def as_text(value):
        return list(map(str, value)) if isinstance(value, tuple) else str(value)

    arguments = inspect.signature(getattr(fo, name)).parameters
    others = ("mask", "embeddings", "head", "update_probability")  # patterns, and a schedule
    given = {key: as_text(p.default) for key, p in arguments.items() if not key.endswith(others)}
    assert from_config({"optimizer": {**given, "name": name.upper(), "lr": "1e-2"}}) == getattr(
        fo, name
    )(0.01)


SCHEDULES = {
    "constant": fo.constant_schedule(0.5),
    "{name: linear_schedule, transition_begin_epochs: 1}": fo.linear_schedule(0.5, 0.0, 100, 10),
    "{name: polynomial, power: 2, end_value: 1e-3}": fo.polynomial_schedule(0.5, 1e-3, 2, 100),
    "{name: cosine_decay, decay_epochs: 3}": fo.cosine_decay_schedule(0.5, 30),
    "{name: exponential_decay, decay_rate: 0.5, transition_epochs: 1, staircase: true}": (
        fo.exponential_decay(0.5, 10, 0.5, staircase=True)
    ),
    "{name: warmup_cosine_decay, warmup_steps: 5, peak_value: 0.5}": (
        fo.warmup_cosine_decay_schedule(0.0, 0.5, 5, 100)
    ),
    "{name: warmup_stable_decay, warmup_steps: 5, cooldown_epochs: 2}": (
        fo.warmup_stable_decay_schedule(0.0, 0.5, 5, 100, 20)
    ),
    "{name: inverse_sqrt, warmup_steps: 4e1}": fo.inverse_sqrt_schedule(0.0, 0.5, 40),
    "{name: piecewise_constant, boundaries_and_scales_epochs: {3: 1e-1}}": (
        fo.piecewise_constant_schedule(0.5, {30: 0.1})
    ),
    "cosine_onecycle": fo.cosine_onecycle_schedule(100, 0.5),
    "linear_onecycle": fo.linear_onecycle_schedule(100, 0.5),
    "{name: join_schedules, schedules: [constant, linear], boundaries_epochs: [2]}": (
        fo.join_schedules([fo.constant_schedule(0.5), fo.linear_schedule(0.5, 0.0, 100)], [20])
    ),
}


@pytest.mark.parametrize("text", SCHEDULES)
def test_schedules(text):
    tx = built(
        f"optimizer: {{name: sgd, lr: 0.5}}\nschedule: {text}", total_steps=100, steps_per_epoch=10
    )
    assert tx == fo.sgd(SCHEDULES[text])


def test_a_schedule_may_state_its_own_values():
    cycle = {"init_value": 0, "peak_value": "1e-1", "warmup_steps": 2, "decay_steps": 10}
    tx = from_config({"optimizer": "lion", "schedule": {"name": "sgdr", "cosine_kwargs": [cycle]}})
    assert tx == fo.lion(fo.sgdr_schedule([{**cycle, "peak_value": 0.1}]))


def test_a_users_optimizer_and_schedule_can_be_registered():
    config.register_optimizer("Heavy Ball", lambda lr, mass=0.5: fo.sgd(lr, momentum=mass))
    config.register_schedule(
        "cooling", lambda value, total_steps: fo.cosine_decay_schedule(value, total_steps)
    )
    tx = built(
        "{optimizer: {name: heavy ball, lr: 1e-2, mass: 9e-1}, schedule: Cooling}", total_steps=7
    )
    assert tx == fo.sgd(fo.cosine_decay_schedule(0.01, 7), momentum=0.9)


def test_a_registration_wins_over_a_built_in_name(monkeypatch):
    monkeypatch.setattr(_registry.OPTIMIZERS, "_factories", {**_registry.OPTIMIZERS._factories})
    config.register_optimizer("AdamW", fo.sgd)
    assert built("{optimizer: {name: adamw, lr: 0.5}}") == fo.sgd(0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clip: {value: 1}", "optimizer: is required"),
        ("[adam]", "config: must be a mapping"),
        ("optimiser: adam", "optimiser: unknown key 'optimiser'. Did you mean 'optimizer'?"),
        ("optimizer: adamww", "optimizer.name: unknown optimizer 'adamww'. Did you mean 'adamw'?"),
        (
            "optimizer: {name: adam, beta: [0.9, 0.9]}",
            "optimizer.beta: unknown key 'beta'. Did you mean 'betas'?",
        ),
        ("optimizer: {name: adam, lr: fast}", "optimizer.lr: input should be a valid number"),
        ("optimizer: {name: adam, lr: yes}", "optimizer.lr: input should be a number"),
        ("optimizer: {name: adam, lr: '0,001'}", "optimizer.lr: input should be a valid number"),
        ("optimizer: {name: adam, lr: 1, LR: 2}", "optimizer.LR: is given twice"),
        ("optimizer: {name: adam, lr: -1}", "lr must be in [0, inf)"),
        (
            "optimizer: {name: adam, betas: [0.9, x]}",
            "optimizer.betas[1]: input should be a valid number",
        ),
        ("optimizer: {name: adam, betas: [0.9]}", "optimizer.betas"),
        ("optimizer: lion", "optimizer.lr: is required"),
        (
            "{optimizer: adam, clip: {mode: nrom, value: 1}}",
            "clip.mode: unknown name 'nrom'. Did you mean 'norm'?",
        ),
        ("{optimizer: adam, clip: 1.0}", "clip: must be a mapping"),
        (
            "{optimizer: adam, no_decay: [a, {regex: '*.bias'}]}",
            "no_decay[1].regex: '*.bias' is not a valid regular",
        ),
        ("{optimizer: adam, no_decay: {regexp: a}}", "Did you mean 'regex'?"),
        ("{optimizer: rprop, no_decay: a}", "no_decay: would have no effect"),
        (
            "{optimizer: adam, schedule: cosine}",
            "schedule.name: unknown schedule 'cosine'. Did you mean 'cosine_decay_schedule'?",
        ),
        (
            "{optimizer: adam, schedule: cosine_decay}",
            "schedule.decay_steps: is required, unless from_config gets total_steps=",
        ),
        (
            "{optimizer: adam, schedule: {name: cosine_decay, decay_epochs: 2}}",
            "schedule.decay_epochs: counts epochs",
        ),
        (
            "{optimizer: adam, schedule: {name: cosine_decay, decay_steps: 2.5}}",
            "schedule.decay_steps: input should be a valid integer",
        ),
        (
            "{optimizer: {name: adam, lr: 1}, schedule: {name: constant, value: 2}}",
            "optimizer.lr: would have no effect",
        ),
        ("{optimizer: adam, groups: {a: {match: b, rl: 1}}}", "groups.a.rl: unknown key 'rl'"),
        ("{optimizer: adam, groups: [{lr: 1}]}", "groups[0].match: is required"),
        (
            "{optimizer: adam, groups: {a: {match: b, lr: {time: 2}}}}",
            "groups.a.lr.time: unknown key",
        ),
        (
            "{optimizer: adam, parts: {a: {match: b, optimizer: {name: sgd, mom: 1}}}}",
            "parts.a.optimizer.mom: unknown key",
        ),
        (
            "{optimizer: adam, layer_decay: {decay: 0.5, embeddings: a, blocks: '('}}",
            "layer_decay.blocks: '(' is not a valid",
        ),
    ],
)
def test_an_error_gives_its_place(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        built(text)


@pytest.mark.parametrize(
    "section",
    [
        {"name": "this.s"},
        {"name": "sgd", "lr": "__import__('this') and 1"},
        {"name": "sgd", "lr": "1/10"},
    ],
)
def test_nothing_is_imported_or_evaluated(section):
    with pytest.raises(ValueError, match=r"^optimizer\."):
        from_config({"optimizer": section})
    assert "this" not in sys.modules


def test_a_config_can_name_every_optimizer_and_schedule():
    for name in [*OPTIMIZERS, "dpsgd", "lbfgs", "polyak_sgd"]:
        assert _registry.OPTIMIZERS.find(name, "") is getattr(fo, name)
    for name in [
        name for name in fo.__all__ if re.search("(?<!by)_schedules?$|^exponential", name)
    ]:
        assert _registry.SCHEDULES.find(name, "") is getattr(fo, name)


def test_a_config_builds_those_that_need_more_than_gradients():
    private = {"lr": "1e-1", "l2_norm_clip": "1", "noise_multiplier": "1.1", "seed": "7"}
    for given, expected in [
        ({"name": "LBFGS", "memory_size": "5"}, fo.lbfgs(memory_size=5)),
        ({"name": "lbfgs", "linesearch": "None"}, fo.lbfgs(linesearch=None)),
        ({"name": "polyak_sgd", "f_min": "1e-2"}, fo.polyak_sgd(f_min=0.01)),
        ({"name": "dpsgd", **private}, fo.dpsgd(0.1, l2_norm_clip=1, noise_multiplier=1.1, seed=7)),
    ]:
        assert from_config({"optimizer": given}) == expected
    with pytest.raises(ValueError, match="linesearch"):
        from_config({"optimizer": {"name": "lbfgs", "linesearch": "zoom"}})


@pytest.mark.parametrize("rate", [0, 0.01, 0.5])
@pytest.mark.parametrize("place", ["groups", "parts"])
@pytest.mark.parametrize(
    "schedule",
    [
        "{name: warmup_cosine_decay, warmup_steps: 2, init_value: 0.05, end_value: 0.1}",
        "{name: warmup_stable_decay, warmup_steps: 1, cooldown_steps: 2, end_value: 0.1}",
        "{name: linear, end_value: 0.1}",
        "{name: exponential_decay, decay_rate: 0.001, end_value: 0.1}",
    ],
)
def test_an_own_rate_never_passes_its_own_peak(schedule, place, rate):
    own = f"lr: {rate}" if place == "groups" else f"optimizer: {{name: sgd, lr: {rate}}}"
    text = f"optimizer: {{name: sgd, lr: 1}}\nschedule: {schedule}\n"
    text += f"{place}: {{own: {{match: a, {own}}}}}"
    tx, ones = built(text, total_steps=6), {"a": torch.ones(()), "b": torch.ones(())}
    state, rates = tx.init(ones), []
    for _ in range(8):
        updates, state = tx.update(ones, state, ones)
        rates.append((-float(updates["a"]), -float(updates["b"])))
    assert max(own for own, _ in rates) == pytest.approx(rate)
    assert rates[-1] == pytest.approx((min(rate, 0.1), 0.1))


def _deep():
    pattern = "a"
    for _ in range(5000):
        pattern = {"exclude": pattern}
    return {"optimizer": "sgd", "freeze": pattern}


def _expanding():
    levels = [f"- &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(9)]
    return yaml.safe_load("\n".join(["optimizer: sgd", "freeze:", "- &a0 x", *levels]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: yaml.safe_load("{optimizer: sgd, freeze: &a [x, *a]}"), "contains itself"),
        (lambda: yaml.safe_load("&a {optimizer: *a}"), "contains itself"),
        (_deep, "more than 32 levels"),
        (_expanding, "over 50,000 items"),
    ],
)
def test_a_config_beyond_the_limits_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        from_config(make())


def test_a_long_list_of_patterns_is_within_the_limits():
    patterns = [{"glob": f"w{i}", "optional": True} for i in range(1500)]
    tx, ones = from_config({"optimizer": "sgd", "freeze": patterns}), {"w7": torch.ones(())}
    assert tx.update(ones, tx.init(ones))[0] == {"w7": 0}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"compress_state": "INT8"}, lambda tx: fo.compress_state(tx, torch.int8)),
        (
            {"compress_state": {"dtype": "torch.bfloat16", "mask": {"exclude": "embed*"}}},
            lambda tx: fo.compress_state(tx, torch.bfloat16, ~fo.glob("embed*")),
        ),
        ({"stochastic_rounding": "True"}, lambda tx: fo.chain(tx, fo.stochastic_rounding())),
        (
            {"compress_state": "bf16", "stochastic_rounding": {"seed": "7"}},
            lambda tx: fo.chain(fo.compress_state(tx, torch.bfloat16), fo.stochastic_rounding(7)),
        ),
        ({"compress_state": False, "stochastic_rounding": "no"}, lambda tx: tx),
    ],
)
def test_compressed_state_and_rounding(keys, expected):
    assert from_config({"optimizer": "adamw", **keys}) == expected(fo.adamw())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"compress_state": "fp8"}, "compress_state.dtype: unknown dtype 'fp8'"),
        ({"compress_state": True}, "compress_state: must be a mapping"),
        ({"stochastic_rounding": "often"}, "stochastic_rounding: must be true, false"),
    ],
)
def test_an_unclear_format_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        from_config({"optimizer": "adamw", **keys})


def test_the_selectors_of_a_matrix_optimizer_may_be_text():
    given = {"name": "muon_with_adamw", "stacks": "False", "others": "None", "head": "out.*"}
    expected = fo.muon_with_adamw(stacks=False, head=fo.glob("out.*"))
    assert from_config({"optimizer": given}) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "{name: Shampoo, lr: 1e-3, block_size: '256', merge_dims: 'false', matrix_eps: 1e-8}",
            fo.shampoo(1e-3, block_size=256, merge_dims=False, matrix_eps=1e-8),
        ),
        (
            "{name: PSGD-Kron, preconditioner_update_probability: 1e-1, seed: 3}",
            fo.psgd_kron(preconditioner_update_probability=0.1, seed=3),
        ),
        (
            "{name: NorMuon, ns_coefficients: Polar-Express}",
            fo.normuon(ns_coefficients="polar_express"),
        ),
        ("{name: muon, ns_coefficients: '(3, -4, 2e0)'}", fo.muon(ns_coefficients=(3, -4, 2))),
        (
            "{name: normuon_with_adamw, ns_steps: 2, ns_coefficients: [[3, -4, 2e0], [2, -1, 0]]}",
            fo.normuon_with_adamw(ns_steps=2, ns_coefficients=[(3, -4, 2), (2, -1, 0)]),
        ),
        (
            "{name: graft, direction: {name: sgd}, Magnitude: {name: adam, lr: 3e-4}}",
            fo.graft(fo.sgd(), fo.adam(3e-4)),
        ),
    ],
)
def test_the_optimizers_for_pretraining(text, expected):
    assert built(f"optimizer: {text}") == expected


def test_the_schedule_of_a_graft_drives_its_magnitude():
    optimizer = "{name: graft, direction: {name: sgd}, magnitude: {name: adam, lr: 0.1}}"
    tx = built(f"optimizer: {optimizer}\nschedule: {{name: cosine_decay}}", total_steps=9)
    assert tx == fo.graft(fo.sgd(), fo.adam(fo.cosine_decay_schedule(0.1, 9)))


@pytest.mark.parametrize(
    ("text", "options"),
    [("true", {}), ("{}", {}), ("'False'", None), ("{Threshold: 1e1}", {"threshold": 10.0})],
)
def test_spikes_are_judged_before_the_clip(text, options):
    inner = fo.chain(fo.clip_by_global_norm(1.0), fo.adam())
    tx = built(f"optimizer: {{name: adam}}\nclip: {{value: 1}}\nskip_spikes: {text}")
    assert tx == (inner if options is None else fo.skip_spikes(inner, **options))


def test_the_sections_for_averages_monitoring_and_compensated_rounding():
    tx = built("""
    optimizer: {name: sgd, lr: 1e-2}
    Average-Weights: {decay: 9e-1}
    compensate_rounding: {dtype: INT8, mask: "*weight"}
    skip_spikes: "true"
    monitor: {every: "1e1"}
    """)
    rounding = fo.compensate_rounding(fo.glob("*weight"), torch.int8)
    steps = fo.chain(fo.sgd(0.01), fo.average_weights(0.9), rounding)
    assert tx == fo.monitor(fo.skip_spikes(steps), 10)
    tx = built("{optimizer: sgd, average_weights: yes, compensate_rounding: {}, monitor: true}")
    assert tx == fo.monitor(fo.chain(fo.sgd(), fo.average_weights(), fo.compensate_rounding()))
    assert built("{optimizer: sgd, average_weights: false, monitor: null}") == fo.sgd()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ema: {decay: 0.9}", "unknown key 'ema'. Known: average_weights,"),
        ("average_weight: true", "Did you mean 'average_weights'"),
        ("average_weights: 0.99", "average_weights: must be true, false, or a mapping"),
        ("monitor: {every: 0}", "monitor: monitor: every must be"),
        ("compensate_rounding: {dtype: bf16}", "compensate_rounding.dtype: unknown dtype"),
        ("compensate_rounding: true, stochastic_rounding: true", "Choose one"),
    ],
)
def test_a_mistake_in_those_sections_is_named(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        built(f"{{optimizer: sgd, {text}}}")
