"""SAM in the transformers Trainer, which never passes a closure."""

import copy
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._adapter.optimizer import Optimizer, has_sam, repeat_at_perturbed_weights
from .._adapter.replay import MicroBatches
from .._compat.extras import require

if not TYPE_CHECKING:
    require("transformers", "transformers", "accelerate")

from transformers import Trainer

__all__ = ["SAMTrainer"]


class SAMTrainer(Trainer):
    """A `Trainer` that makes SAM's second pass over all the micro-batches of a step.

    It takes the same arguments, and changes nothing for a chain without SAM. To add it to another
    trainer, write `class MyTrainer(SAMTrainer, Seq2SeqTrainer)`.

    Examples:
        >>> from functorch_optim.integrations.transformers import SAMTrainer
        >>> tx = fo.chain(fo.sam(rho=0.05), fo.adamw(5e-5))
        >>> trainer = lambda model, args: SAMTrainer(
        ...     model, args, optimizer_cls_and_kwargs=(fo.Optimizer, {"tx": tx, "module": model})
        ... )
    """

    @functools.cached_property
    def _micro_batches(self) -> MicroBatches:
        return MicroBatches()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._micro_batches.clear()  # an earlier run may have stopped in the middle of a step
        return super().train(*args, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        stock_step, optimizer = super().training_step, self.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
            optimizer = optimizer.optimizer  # type: ignore[union-attr]
        if not (isinstance(optimizer, Optimizer) and has_sam(optimizer)):
            return stock_step(model, inputs, num_items_in_batch)

        def run() -> Tensor:
            # A copy, because compute_loss may pop the labels.
            return stock_step(model, copy.copy(inputs), num_items_in_batch)

        self._micro_batches.record(run, model)
        loss = run()
        if self.accelerator.sync_gradients:
            scaler = self.accelerator.scaler
            repeat_at_perturbed_weights(optimizer, model, self._micro_batches, scaler, self._clip)
            self._micro_batches.clear()
        return loss

    def _clip(self) -> None:
        """`max_grad_norm` for the first gradient. The Trainer sees to the second."""
        if self.args.max_grad_norm > 0 and self.model is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm)
