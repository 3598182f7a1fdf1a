"""One chain trains one network twice: in a torch.func loop, and in a classic loop."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import digits
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import functorch_optim as fo

EPOCHS, MAX_NORM, RHO, DECAY = 30, 1.0, 0.05, 0.05
STEPS = EPOCHS * digits.STEPS_PER_EPOCH

TX = fo.chain(
    fo.clip_by_global_norm(MAX_NORM),
    fo.sam(rho=RHO),
    fo.scale_by_adam(),
    fo.add_decayed_weights(DECAY, mask=~fo.glob("*.bias", "norm.*")),
    fo.scale_by_learning_rate(fo.warmup_cosine_decay_schedule(0.0, 1e-2, STEPS // 10, STEPS)),
)


def report(epoch: int, loss: Tensor, metrics: dict[str, Tensor]) -> None:
    if epoch % 5 == 4:
        norm, lr = metrics["grad_norm"], metrics["lr"]
        print(
            f"  epoch {epoch + 1:2}  loss {loss:.4f}  gradient norm {norm:.3f}  rate {lr:.5f}",
            flush=True,
        )


def functional_loop() -> float:
    model = digits.network()

    def loss_fn(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(torch.func.functional_call(model, params, x), y)

    params = fo.detach(dict(model.named_parameters()))
    state = TX.init(params)
    for epoch in range(EPOCHS):
        for x, y in digits.batches(epoch):
            grads, loss = torch.func.grad_and_value(loss_fn)(params, x, y)
            grad_fn = partial(torch.func.grad(loss_fn), x=x, y=y)
            updates, state = TX.update(grads, state, params, grad_fn=grad_fn)
            params = fo.apply_updates(params, updates)
        report(epoch, loss, fo.metrics(state))
    return digits.accuracy(partial(torch.func.functional_call, model, params))


def classic_loop(model: nn.Module, optimizer: fo.Optimizer) -> float:
    def closure(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        return loss.detach()

    for epoch in range(EPOCHS):
        for x, y in digits.batches(epoch):
            loss = optimizer.step(partial(closure, x, y))
        report(epoch, loss, optimizer.metrics())
    return digits.accuracy(model)


def step_times(model: nn.Module, optimizer: fo.Optimizer) -> list[float]:
    """Ours, and the same work with torch's fastest parts. Both leave out the model's passes."""
    twin = digits.network()
    params = list(twin.parameters())
    our_params = list(model.parameters())
    grads = [param.grad for param in our_params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    groups = [
        {"params": [p for p in params if (p.ndim > 1) == on], "weight_decay": DECAY * on}
        for on in (True, False)
    ]
    adamw = torch.optim.AdamW(groups, fused=True)

    def ours() -> None:
        with optimizer.second_pass():
            for param, grad in zip(our_params, grads, strict=True):
                param.grad = grad
        optimizer.step()

    @torch.no_grad()
    def torchs() -> None:
        norm = nn.utils.clip_grad_norm_(params, MAX_NORM).clamp(max=MAX_NORM).item()
        saved = [param.clone() for param in params]
        for param in params:
            param.add_(param.grad, alpha=RHO / (norm + 1e-9))
        for param, weights in zip(params, saved, strict=True):
            param.copy_(weights)
        nn.utils.clip_grad_norm_(params, MAX_NORM)
        adamw.step()

    def milliseconds(step: Callable[[], None]) -> float:
        start = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - start)

    pairs = [(milliseconds(ours), milliseconds(torchs)) for _ in range(300)]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def main() -> None:
    print("torch.func loop")
    print(f"  held-out accuracy {functional_loop():.1%}")
    print("classic loop", flush=True)
    model = digits.network()
    optimizer = fo.Optimizer(model, TX)
    print(f"  held-out accuracy {classic_loop(model, optimizer):.1%}")
    ours, torchs = step_times(model, optimizer)
    print(
        f"optimizer step: {ours:.2f} ms; torch's clip, SAM by hand and fused AdamW: {torchs:.2f} ms"
    )


if __name__ == "__main__":
    main()
