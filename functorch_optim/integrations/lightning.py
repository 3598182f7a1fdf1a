"""SAM and evaluation weights in Lightning."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.hooks import RemovableHandle

from .._adapter.closures.replay import MicroBatches
from .._adapter.loops import has_sam, repeat_at_perturbed_weights
from .._adapter.optimizer import Optimizer
from .._compat.extras import require
from ._sharded import ask_as_saved

if not TYPE_CHECKING:
    require("lightning", "lightning")

from lightning.pytorch import Callback, LightningModule, Trainer

__all__ = ["EvalWeightsCallback", "SAMCallback"]


class EvalWeightsCallback(Callback):
    """Validates with the chain's evaluation weights, and leaves them in the model after `fit`.

    They stay there until the next training batch, so a checkpoint holds the weights that were
    scored. The training weights are then in the optimizer's state, and a resume is exact.

    Examples:
        >>> from functorch_optim.integrations.lightning import EvalWeightsCallback
        >>> callbacks = [EvalWeightsCallback()]  # for lightning.Trainer(callbacks=callbacks)
    """

    _hooks: Sequence[RemovableHandle] = ()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning loads a sharded checkpoint after this, and only then says which."""
        self._hooks = [
            ask_as_saved(optimizer, lambda: trainer.ckpt_path, f"optimizer_{i}.")
            for i, optimizer in enumerate(trainer.optimizers)
            if isinstance(optimizer, Optimizer)
        ]

    def _remove_hooks(self, *args: Any, **kwargs: Any) -> None:
        for hook in vars(self).pop("_hooks", ()):
            hook.remove()

    on_sanity_check_start = on_train_start = on_fit_end = on_exception = _remove_hooks

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        for optimizer in _optimizers(trainer):
            optimizer.train()

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":  # `validate` may have loaded other weights since
            for optimizer in _optimizers(trainer):
                optimizer.eval()

    on_validation_start = on_train_epoch_end = on_train_end = _evaluate


class SAMCallback(Callback):
    """Makes SAM's second pass over all the micro-batches of a step.

    Lightning's own closure repeats only the last micro-batch, and under `16-mixed` there is none.
    This callback calls `training_step` again for each, with the same random draws and with
    `self.log` switched off. It does nothing for a chain without SAM.

    Examples:
        >>> from functorch_optim.integrations.lightning import SAMCallback
        >>> callbacks = [SAMCallback()]  # for lightning.Trainer(callbacks=callbacks)
    """

    def __init__(self) -> None:
        self._batches = MicroBatches()
        self._ends_step = False

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles callbacks to start its processes, before there is any micro-batch."""
        return {**vars(self), "_batches": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _batches=MicroBatches())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            raise ValueError(
                "SAMCallback serves automatic optimization. In a manual training_step, pass a "
                "closure to step(), or use optimizer.second_pass()."
            )
        self._batches.clear()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if _sam_optimizer(trainer) is not None:
            run = functools.partial(_forward_and_backward, trainer, batch, batch_idx)
            self._batches.record(run, pl_module)
            done = batch_idx + 1
            last = trainer.is_last_batch or done == trainer.num_training_batches
            self._ends_step = last or done % trainer.accumulate_grad_batches == 0

    # Not later: by on_before_optimizer_step, a scaler has had its one look at the gradients.
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = _sam_optimizer(trainer)
        if optimizer is None or not self._ends_step:
            return
        clip = functools.partial(
            pl_module.configure_gradient_clipping,
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )
        self._ends_step = False
        with _without_logging(pl_module):
            model = trainer.strategy.model or pl_module
            repeat_at_perturbed_weights(optimizer, model, self._batches, _scaler(trainer), clip)
        self._batches.clear()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        """Where the last `training_step` returned `None`, no backward pass has followed it."""
        accumulated = any(param.grad is not None for param in pl_module.parameters())
        if self._ends_step and accumulated and _scaler(trainer) is None:
            self.on_after_backward(trainer, pl_module)
        self._batches.clear()


def _optimizers(trainer: Trainer) -> list[Optimizer]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer)]


def _sam_optimizer(trainer: Trainer) -> Optimizer | None:
    return next(filter(has_sam, _optimizers(trainer)), None)


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _forward_and_backward(trainer: Trainer, batch: Any, batch_idx: int) -> None:
    module, scaler = trainer.lightning_module, _scaler(trainer)
    parameters = inspect.signature(module.training_step).parameters.values()
    takes_index = len(parameters) > 1 or any(p.kind == p.VAR_POSITIONAL for p in parameters)
    output = trainer.strategy.training_step(*((batch, batch_idx) if takes_index else (batch,)))
    loss = output["loss"] if isinstance(output, Mapping) else output
    if loss is not None:
        loss = loss / trainer.accumulate_grad_batches
        module.backward(loss if scaler is None else scaler.scale(loss))


@contextlib.contextmanager
def _without_logging(module: LightningModule) -> Iterator[None]:
    vars(module)["log"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del vars(module)["log"]
