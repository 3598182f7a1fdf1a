"""What each release is recorded on. Add cases freely, but never change or rename one.

Recorded pickles name this module, so it must not move either.
"""

import collections
import dataclasses

import optree
import torch
from torch import nn

import functorch_optim as fo

SHAPES = {"0.weight": (3, 2), "0.bias": (3,), "1.weight": (2, 3), "embed": ()}
MATRICES = {"0.weight": (3, 2), "1.weight": (2, 3)}
WARM_UP = fo.warmup_cosine_decay_schedule(0.0, 0.05, 3, 12)
WEIGHTS, BIASES = fo.min_ndim(2), fo.glob("*bias")
Layer = collections.namedtuple("Layer", "weight bias")


@dataclasses.dataclass(frozen=True)
class users_rule(fo.Rule):
    """Uses every hook and attribute that the first release documents."""

    memory: fo.Hyper = 0.9
    signed: bool = False
    mask: fo.Mask | None = None

    role = "optimizer"
    leaf_scalars = {"calls": 0}
    tree_scalars = {"norm": 0.0}
    metrics = ("norm",)
    sums = ("squares",)
    leaf_options = ("signed",)

    def init_leaf(self, param):
        return {"m": torch.zeros_like(param)}

    def prepare(self, s):
        return {"share": 1 - s.memory}

    def measure(self, grad, state, param, s):
        return ((grad * s.share).square(),)

    def scalars(self, s):
        return {"calls": s.calls + 1, "norm": fo.safe_sqrt(s.squares)}

    def update_leaf(self, grad, state, param, s):
        m = torch.lerp(state["m"], grad, s.share)
        return (m.sign() if self.signed else m / s.norm) / s.calls, {"m": m}

    def eval_leaf(self, state, param, s):
        return param - state["m"]


def remember(params):
    return {"last": optree.tree_map(torch.zeros_like, params), "calls": 0}


def blend(updates, state, params):
    calls = state["calls"] + 1
    blended = optree.tree_map(lambda u, last: u + last / calls, updates, state["last"])
    return blended, {"last": updates, "calls": calls}


PLAIN = fo.GradientTransformation(remember, blend)
DECAYED = (
    "sgd adam adamw adamax nadam radam rmsprop adagrad adadelta asgd adafactor muon lion lamb "
    "lars adabelief adan ademamix novograd prodigy schedule_free_adamw"
)
SCHEDULES = {
    "constant": fo.constant_schedule(0.1),
    "linear": fo.linear_schedule(0.1, 0.01, 5, 1),
    "polynomial": fo.polynomial_schedule(0.1, 0.01, 2.0, 7),
    "cosine": fo.cosine_decay_schedule(0.1, 7, 0.1),
    "exponential": fo.exponential_decay(0.1, 2, 0.5, staircase=True),
    "piecewise": fo.piecewise_constant_schedule(0.1, {2: 0.5, 6: 0.1}),
    "cosine_onecycle": fo.cosine_onecycle_schedule(10, 0.1),
    "linear_onecycle": fo.linear_onecycle_schedule(10, 0.1),
    "joined": fo.join_schedules([fo.constant_schedule(0.1), WARM_UP], [2]),
    "sgdr": fo.sgdr_schedule(
        [{"init_value": 0, "peak_value": 0.1, "warmup_steps": 1, "decay_steps": 4}] * 2
    ),
    "stable": fo.warmup_stable_decay_schedule(0.0, 0.1, 2, 8, 3),
    "inverse_sqrt": fo.inverse_sqrt_schedule(0.0, 0.1, 2),
}
STAGES = {
    "clip": fo.clip(0.3),
    "clip_by_global_norm": fo.clip_by_global_norm(0.5),
    "clip_by_block_rms": fo.clip_by_block_rms(0.3),
    "adaptive_grad_clip": fo.adaptive_grad_clip(0.2, mask=WEIGHTS),
    "centralize": fo.centralize(),
    "zero_nans": fo.zero_nans(),
    "add_noise": fo.add_noise(0.01, 0.55, 3),
    "ema": fo.ema(0.7),
    "scale": fo.scale(0.5),
    "trust_ratio": fo.scale_by_trust_ratio(0.1, eps=0.01),
    "sam": fo.sam(0.3),
    "adaptive sam": fo.sam(0.3, adaptive=True, mask=WEIGHTS, every=3),
    "asam": fo.asam(),
    "gsam": fo.gsam(0.3, alpha=0.4),
    "freeze": fo.freeze(BIASES | fo.regex("^1")),
    "masked": fo.masked(fo.scale_by_adam(), WEIGHTS & ~fo.glob("1.*")),
    "named": fo.named("slow", fo.trace(0.99)),
    "users_rule": users_rule(mask=WEIGHTS),
    "plain": PLAIN,
    "masked plain": fo.masked(PLAIN, WEIGHTS),
}
_MOMENTUM = fo.sgd(WARM_UP, momentum=0.9)
_MODEL = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2, bias=False))

CHAINS = {
    **{name: getattr(fo, name)(0.05) for name in [*DECAYED.split(), "rprop", "yogi"]},
    **{
        f"{name}, scheduled and decayed": getattr(fo, name)(
            WARM_UP, weight_decay=0.1, mask=fo.glob("0.weight")
        )
        for name in DECAYED.split()
    },
    **{f"schedule {name}": fo.sgd(schedule) for name, schedule in SCHEDULES.items()},
    **{f"stage {name}": fo.chain(stage, _MOMENTUM) for name, stage in STAGES.items()},
    "amsgrad": fo.adam(0.05, amsgrad=True, raw_eps=True, maximize=True),
    "nesterov": fo.sgd(0.05, momentum=0.9, nesterov=True),
    "dampening": fo.sgd(0.05, momentum=0.9, dampening=0.5),
    "centered": fo.rmsprop(0.05, momentum=0.5, centered=True),
    "safeguard": fo.prodigy(safeguard_warmup=True, estim_lr0=1e-2),
    "schedule-free warm-up": fo.schedule_free_adamw(0.05, warmup_steps=6),
    "decay before adan": fo.chain(fo.add_decayed_weights(0.1), fo.adan(0.05)),
    "tensor and tree rates": fo.sgd(
        {"0": torch.tensor(0.125), "1": WARM_UP, "embed": 0.2},
        weight_decay=0.1,
        mask=fo.instance_of(_MODEL, nn.Linear),
    ),
    "multi_steps": fo.multi_steps(fo.adam(WARM_UP), 3),
    "apply_if_finite": fo.apply_if_finite(fo.chain(fo.sam(), fo.adam(WARM_UP))),
    "lookahead": fo.lookahead(_MOMENTUM, 3),
    "average_weights": fo.chain(_MOMENTUM, fo.average_weights(0.8)),
    "compensate_rounding": fo.chain(_MOMENTUM, fo.compensate_rounding()),
    "partition": fo.partition(
        {"muon": (WEIGHTS, fo.muon(0.02)), "rest": (None, fo.named("b", fo.prodigy()))}
    ),
    "with_groups": fo.with_groups(
        fo.adamw(WARM_UP), {"bias": fo.Group(BIASES, lr=fo.times(2), betas=(0.5, 0.9))}
    ),
    "with_layer_decay": fo.with_layer_decay(
        fo.adamw(WARM_UP), 0.5, embeddings=fo.glob("embed"), blocks=r"^(\d+)\."
    ),
}


class odd_steps(fo.Gate):
    """It was recorded as a plain rule with a role, like the three below, and is now upgraded."""

    gate_clock = "odd_steps"
    tree_scalars = {"calls": 0}

    def scalars(self, s):
        return {"calls": s.calls + 1, "open": s.calls % 2 == 0}


class uphill_twice_in_three(fo.Ascent):
    scratch_keys = ("first",)

    def ascent_due(self, count):
        return count % 3 != 1

    def update_leaf(self, grad, state, param, s):
        return grad / 8, {"first": grad}


class mean_of_both(fo.Rule):
    scratch_keys = ("first",)

    def update_leaf(self, grad, state, param, s):
        return (grad + state["first"]) / 2, {}


class graft(fo.Comparison):
    def update_leaf(self, grad, state, param, s):
        return state["incoming"] * grad.norm() / state["incoming"].norm(), {}


class on_a_grid(fo.Rounding):
    raw_param, needs_uniform = False, True

    def update_leaf(self, grad, state, param, s):
        return (grad * 1024 + s.uniform).floor() / 1024, {}


class centred(fo.TreeRule):
    def init_tree(self, params):
        return {"total": torch.zeros((), dtype=torch.float64)}

    def update_tree(self, updates, state, params):
        total = state["total"] + sum(u.sum() for u in optree.tree_leaves(updates))
        return optree.tree_map(lambda u: u - total / 100, updates), {"total": total}


def halved(tree, params=None):
    return optree.tree_map(lambda x: x / 2, tree)


def inverse_schedule(count):
    return 0.1 / (1 + count.double())


_LATER_STAGES = {
    "sign": fo.scale_by_sign(),
    "track_norms": fo.track_norms("grad"),
    "stateless": fo.stateless(halved),
    "stateless_with_tree_map": fo.stateless_with_tree_map(halved),
    "late sam": fo.sam(0.3, start=2),
    "users tree rule": centred(),
    "users ascent": fo.chain(uphill_twice_in_three(), mean_of_both()),
    "users comparison": fo.compared(fo.scale_by_adam(), graft()),
    "cautious": fo.cautious(fo.scale_by_adam()),
}
_LATER_SCHEDULES = {
    "interpolated": fo.piecewise_interpolate_schedule("cosine", 0.1, {2: 0.5, 6: 0.1}),
    "warmup_constant": fo.warmup_constant_schedule(0.0, 0.1, 3),
    "warmup_exponential": fo.warmup_exponential_decay_schedule(0.0, 0.1, 2, 2, 0.5),
    "users": inverse_schedule,
}
# New in 4b2f92f.
CHAINS |= {
    **{f"stage {name}": fo.chain(stage, _MOMENTUM) for name, stage in _LATER_STAGES.items()},
    **{f"schedule {name}": fo.sgd(schedule) for name, schedule in _LATER_SCHEDULES.items()},
    "adopt": fo.adopt(WARM_UP, weight_decay=0.1),
    "soap": fo.soap(0.05, precondition_frequency=3, max_precond_dim=2),
    "galore": fo.galore(0.05, rank=1, update_proj_gap=3),
    "schedule_free_sgd": fo.schedule_free_sgd(0.05, warmup_steps=2),
    "sign_sgd": fo.sign_sgd(0.05),
    "sparse_adam": fo.sparse_adam(0.05),
    "muon in blocks": fo.muon(0.05, blocks=(1, 1), adjust_lr_fn="match_rms_adamw"),
    "with adamw, muon": fo.muon_with_adamw(0.05, head=False, embeddings=fo.glob("embed")),
    "lbfgs without a search": fo.lbfgs(0.1, memory_size=3, linesearch=None),
    "int8": fo.chain(fo.compress_state(fo.adamw(WARM_UP), torch.int8), fo.stochastic_rounding()),
    "bfloat16": fo.compress_state(fo.lion(WARM_UP), torch.bfloat16),
    "compressed plain": fo.chain(fo.compress_state(PLAIN, torch.int8), _MOMENTUM),
    "project": fo.chain(_MOMENTUM, fo.project(fo.projections.projection_l2_ball)),
    "keep_params_nonnegative": fo.chain(_MOMENTUM, fo.keep_params_nonnegative()),
    "users gate": fo.gated(fo.adam(WARM_UP), odd_steps()),
    "users rounding": fo.chain(_MOMENTUM, on_a_grid()),
}


class every_third(fo.Gate):
    tree_scalars = {"calls": 0}

    def scalars(self, s):
        return {"calls": s.calls + 1, "open": s.calls % 3 != 2}


class mean_with_other(fo.Comparison):
    def update_leaf(self, grad, state, param, s):
        return (grad + state["incoming"]) / 2, {}


@dataclasses.dataclass(frozen=True)
class jittered_tree(fo.TreeRule):
    size: fo.Hyper = 0.1

    needs_uniform = True

    def update_tree(self, updates, state, params, s):
        return optree.tree_map(lambda u, r: u + s.size * r, updates, s.uniform), state


_EMBED = fo.glob("embed")
# New in 6bd563d.
CHAINS |= {
    "shampoo": fo.shampoo(WARM_UP, precondition_frequency=3, block_size=2, matrix_eps=1e-3),
    "psgd_kron": fo.psgd_kron(0.05, weight_decay=0.1, seed=3),
    "muon with row norms": fo.normuon(0.05),
    "with adamw, normuon": fo.normuon_with_adamw(0.05, head=False, embeddings=_EMBED),
    "with adamw, others": fo.muon_with_adamw(
        0.05, head=False, embeddings=_EMBED, others=fo.glob("1.*"), ns_steps=3
    ),
    "soap in blocks": fo.soap(0.05, precondition_frequency=3, block_size=2, max_precond_dim=1),
    "optimistic_adam": fo.optimistic_adam(WARM_UP, weight_decay=0.1),
    "graft": fo.chain(fo.graft(fo.scale_by_sign(), fo.scale_by_adam()), _MOMENTUM),
    "skip_spikes": fo.skip_spikes(fo.adamw(WARM_UP), threshold=1.05, patience=2),
    "int8 from a size": fo.compress_state(fo.adamw(WARM_UP), torch.int8, fo.min_size(4)),
    "int8 residual": fo.chain(_MOMENTUM, fo.compensate_rounding(dtype=torch.int8)),
    "subclassed gate": fo.gated(fo.adam(WARM_UP), every_third()),
    "compared against": fo.chain(
        fo.compared(fo.scale_by_adam(), mean_with_other(), against=fo.scale_by_sign()), _MOMENTUM
    ),
    "tree rule with scalars": fo.chain(jittered_tree(), _MOMENTUM),
}

# Chains that need more than a gradient, each with the tensors that it is recorded on.
_REAL = {"w": torch.tensor([[0.5, -1.0], [2.0, 0.25], [1.5, 1.0]], dtype=torch.float64)}
_COMPLEX = {"w": torch.view_as_complex(_REAL["w"])}
WITH_A_LOSS = {
    "lbfgs": (fo.lbfgs(memory_size=3), _REAL),
    "backtracking": (fo.chain(fo.sgd(1.0), fo.scale_by_backtracking_linesearch(8)), _REAL),
    "polyak": (fo.polyak_sgd(0.5), _REAL),
    "plateau": (fo.chain(fo.sgd(0.01), fo.reduce_on_plateau(0.5, patience=1, rtol=0.5)), _REAL),
    "dpsgd": (fo.dpsgd(0.1, l2_norm_clip=1.0, noise_multiplier=0.5, seed=3, momentum=0.5), _REAL),
    "complex": (fo.adam(0.05), _COMPLEX),
    "sparse": (fo.sparse_adam(0.05), _REAL),
    "in backward": (fo.adamw(WARM_UP), _REAL),
    "sophia": (fo.sophia(0.01, update_interval=3, seed=3), _REAL),
}


def optimizer_with_a_loss(name, weights):
    named = {key: nn.Parameter(w.clone()) for key, w in weights.items()}
    tx = WITH_A_LOSS[name][0]
    return named, fo.Optimizer(named.items(), tx, step_in_backward=name == "in backward")


def steps_with_a_loss(name, named, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        w = named["w"]
        w = nn.functional.embedding(torch.tensor([0, 2]), w, sparse=True) if name == "sparse" else w
        loss = (w.abs() ** 4).sum() + (w.sum() - 1).abs() ** 2
        loss.backward()
        return loss.detach()

    for _ in range(steps):
        examples = {"w": torch.stack([named["w"].sin(), named["w"].cos()]).detach()}
        optimizer.step(closure, **({"per_example_grads": examples} if name == "dpsgd" else {}))
    return {key: w.detach().clone() for key, w in named.items()}


# Optimizer classes, each with its keywords. They were first recorded for 6bd563d.
CLASSES = {
    **{name: (getattr(fo.optim, name), {"lr": 0.05}) for name in fo.optim.__all__},
    "SGD": (fo.optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}),
    "LBFGS": (fo.optim.LBFGS, {"max_iter": 2, "line_search_fn": "strong_wolfe"}),
    "AdamW8bit": (fo.optim.AdamW8bit, {"lr": 0.05, "min_8bit_size": 4}),
    "scheduled": (fo.optim.AdamW, {"lr": WARM_UP}),
    "from a function": (fo.optimizer_class(fo.lion), {"lr": 0.05}),
}


def optimizer_of_a_class(name, weights=_REAL):
    named = {key: nn.Parameter(w.clone()) for key, w in weights.items()}
    cls, keywords = CLASSES[name]
    return named, cls(named.values(), **keywords)


# On a list of namedtuples, whose leaves the first release named by position.
NAMEDTUPLE_CHAIN = fo.chain(
    fo.add_noise(0.01, 0.55),
    fo.masked(PLAIN, fo.glob("*.0")),
    fo.adamw(0.05, weight_decay=0.5, mask=~fo.glob("*.1")),
)


def shapes_for(name):
    return MATRICES if name.startswith("muon") else SHAPES


def namedtuple_steps(params, state, steps):
    for _ in range(steps):
        grads = optree.tree_map(torch.sin, params)
        updates, state = NAMEDTUPLE_CHAIN.update(grads, state, params)
        params = fo.apply_updates(params, updates)
    return params, state
