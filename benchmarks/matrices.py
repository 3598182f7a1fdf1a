"""The matrix optimizers against their peers, on the hidden matrices of a transformer."""

import functools
from collections.abc import Callable, Iterator, Mapping

import torch

import functorch_optim as fo

from .contenders import DECAY, LR, Problem, Step
from .shapes import Shapes
from .timing import Ratio, compare, seconds

Build = Callable[[Problem], torch.optim.Optimizer]
Rows = Iterator[tuple[str, str, Ratio]]
FREQUENCY = 10
SIZES = {"12 layers of width 192": (12, 192), "2 layers of width 512": (2, 512)}
# A cycle takes seconds, and so does one step in bf16 on a processor that has to emulate it.
_compare = functools.partial(compare, warm_ups=2, least=3)


def hidden_matrices(layers: int, width: int) -> Shapes:
    own = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    return {
        f"{layer}.{name}": (rows * width, columns * width)
        for layer in range(layers)
        for name, (rows, columns) in own.items()
    }


def _cycle(problem: Problem, build: Build) -> Step:
    """The steps from one decomposition to the next, on changing gradients as in training."""
    optimizer = build(problem)

    def steps() -> None:
        for _ in range(FREQUENCY):
            for grad in problem.grads.values():
                grad.view(-1).copy_(grad.view(-1).roll(7919))
            problem.set_grads()  # HeavyBall takes them away
            optimizer.step()

    return steps


def _ours(tx: fo.GradientTransformation) -> Build:
    return lambda problem: fo.Optimizer(problem.params, tx)


def muon(shapes: Shapes, device: str, budget: float) -> Rows:
    theirs = torch.optim.Muon(Problem(shapes, device).params, LR, DECAY)
    for name, bfloat16 in (("Muon, bf16", True), ("Muon, float32", False)):
        ours = _ours(fo.muon(LR, weight_decay=DECAY, bfloat16=bfloat16))(Problem(shapes, device))
        yield name, "torch Muon, bf16", _compare(ours.step, theirs.step, device, budget)


def normuon(shapes: Shapes, device: str, budget: float) -> Rows:
    import pytorch_optimizer

    def peer(foreach: bool) -> Step:
        group = {"params": Problem(shapes, device).params, "use_muon": True}
        return pytorch_optimizer.NorMuon([group], LR, weight_decay=DECAY, foreach=foreach).step

    theirs = min(
        map(peer, (False, True)), key=lambda step: min(seconds(step, device) for _ in range(2))
    )
    for name, bfloat16 in (("NorMuon, bf16", True), ("NorMuon, float32", False)):
        ours = _ours(fo.normuon(LR, weight_decay=DECAY, bfloat16=bfloat16))(Problem(shapes, device))
        yield name, "pytorch_optimizer NorMuon, bf16", _compare(ours.step, theirs, device, budget)


def soap(shapes: Shapes, device: str, budget: float) -> Rows:
    """All rotate both axes of each matrix, in float32."""
    import heavyball
    import pytorch_optimizer

    shared = {"betas": (0.95, 0.95), "weight_decay": DECAY, "precondition_frequency": FREQUENCY}
    peers = {
        "HeavyBall SOAP": lambda problem: heavyball.SOAP(
            problem.params, LR, max_precond_dim=10_000, merge_dims=False, **shared
        ),
        "pytorch_optimizer SOAP": lambda problem: pytorch_optimizer.SOAP(
            problem.params, LR, **shared
        ),
    }
    return _in_cycles("SOAP", fo.soap(LR, **shared), peers, shapes, device, budget)


def shampoo(shapes: Shapes, device: str, budget: float) -> Rows:
    """All have blocks of up to 1,024, and graft. The peer has two ways to find its roots."""
    import pytorch_optimizer

    def peer(problem: Problem, use_svd: bool) -> torch.optim.Optimizer:
        return pytorch_optimizer.ScalableShampoo(
            problem.params,
            LR,
            weight_decay=DECAY,
            decoupled_weight_decay=True,
            start_preconditioning_step=FREQUENCY,
            preconditioning_compute_steps=FREQUENCY,
            block_size=1024,
            graft_type=3,  # That is RMSprop, the nearest to Adam that it has.
            nesterov=False,
            use_svd=use_svd,
        )

    peers = {
        "pytorch_optimizer ScalableShampoo, SVD": functools.partial(peer, use_svd=True),
        "pytorch_optimizer ScalableShampoo, Newton": functools.partial(peer, use_svd=False),
    }
    tx = fo.shampoo(LR, weight_decay=DECAY, precondition_frequency=FREQUENCY)
    return _in_cycles("Shampoo", tx, peers, shapes, device, budget)


def psgd(shapes: Shapes, device: str, budget: float) -> Rows:
    """All have a dense factor for both axes, in float32, which learns at one step in ten."""
    import heavyball
    import pytorch_optimizer

    shared = {"weight_decay": DECAY, "preconditioner_update_probability": 1 / FREQUENCY}
    peers = {
        "HeavyBall PSGDKron": lambda problem: heavyball.PSGDKron(problem.params, LR, **shared),
        "pytorch_optimizer Kron": lambda problem: pytorch_optimizer.Kron(
            problem.params, LR, weight_decay=DECAY, pre_conditioner_update_probability=1 / FREQUENCY
        ),
    }
    return _in_cycles("PSGD", fo.psgd_kron(LR, **shared), peers, shapes, device, budget)


def _in_cycles(
    name: str,
    tx: fo.GradientTransformation,
    peers: Mapping[str, Build],
    shapes: Shapes,
    device: str,
    budget: float,
) -> Rows:
    ours = _cycle(Problem(shapes, device), _ours(tx))
    for peer, build in peers.items():
        theirs = _cycle(Problem(shapes, device), build)
        ratio = _compare(ours, theirs, device, budget)
        a_step = {"ours_ms": ratio.ours_ms / FREQUENCY, "peer_ms": ratio.peer_ms / FREQUENCY}
        yield name, peer, ratio._replace(**a_step)


COMPARISONS = (muon, normuon, soap, shampoo, psgd)
