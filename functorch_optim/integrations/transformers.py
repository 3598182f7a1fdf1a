"""Chains, SAM and evaluation weights in the transformers Trainer."""

import contextlib
import copy
import functools
import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._adapter.closures.replay import MicroBatches
from .._adapter.groups.values import same_value
from .._adapter.loops import (
    free_gradients,
    has_sam,
    repeat_at_perturbed_weights,
    steps_in_backward,
    unwrapped,
)
from .._adapter.optimizer import Optimizer
from .._compat.extras import require
from .._engine.distributed.sharding import clip_grad_norm
from .._rule.transformation import GradientTransformation, require_transformation
from ._settings import Reconciler, is_set, replaces_trainers_clip
from ._sharded import ask_as_saved

if not TYPE_CHECKING:
    require("transformers", "transformers", "accelerate")

from transformers import Trainer, TrainerCallback
from transformers.training_args import OptimizerNames

__all__ = ["ChainTrainer", "SAMTrainer"]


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
        tx = self._chain()
        if tx is not None and replaces_trainers_clip(tx, self.args):
            self.args = copy.copy(self.args)
            self.args.max_grad_norm = 0.0
        return super().train(*args, **kwargs)

    def _chain(self) -> GradientTransformation | None:
        if isinstance(optimizer := unwrapped(self.optimizer), Optimizer):
            return optimizer._adapter.tx
        _, keywords = self.optimizer_cls_and_kwargs or (None, {})
        tx = keywords.get("tx")
        return tx if isinstance(tx, GradientTransformation) else None

    def _check_steps_in_backward(self) -> None:
        if self.args.max_grad_norm > 0:
            raise ValueError(
                "With step_in_backward, no gradient is left to clip. Set max_grad_norm=0."
            )
        if self.args.gradient_accumulation_steps > 1:
            raise ValueError(
                "With step_in_backward, gradients cannot accumulate. Set "
                "gradient_accumulation_steps=1, and wrap the chain in fo.multi_steps."
            )
        if self.accelerator.scaler is not None:
            raise ValueError("With step_in_backward, no gradient is left to unscale. Use bf16.")

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        is_built_here = self.optimizer is None and self.optimizer_cls_and_kwargs is not None
        # A trainer that was written for transformers 4 takes no model.
        optimizer = super().create_optimizer(*[] if model is None else [model])
        if not (is_built_here and isinstance(optimizer, Optimizer)):
            return optimizer
        has_that_rate = same_value(optimizer.defaults["lr"], self.args.learning_rate)
        if is_set(self.args, "learning_rate") and not has_that_rate:
            raise ValueError(
                "The learning_rate of the TrainingArguments does not reach an optimizer from "
                "optimizer_cls_and_kwargs. Give the chain that rate, or use ChainTrainer."
            )
        return optimizer

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        stock_step = super().training_step
        optimizer = unwrapped(self.optimizer)
        if steps_in_backward(optimizer):
            self._check_steps_in_backward()
            loss = stock_step(model, inputs, num_items_in_batch)
            free_gradients(optimizer)  # The Trainer measures them, even where it does not clip.
            return loss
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

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        def folder() -> pathlib.Path | None:
            """This is where Accelerate saves the state under FSDP2."""
            return None if checkpoint is None else pathlib.Path(checkpoint, "optimizer_0")

        with contextlib.ExitStack() as stack:
            if isinstance(optimizer := unwrapped(self.optimizer), Optimizer):
                stack.enter_context(ask_as_saved(optimizer, folder, "optimizer."))
            super()._load_optimizer_and_scheduler(checkpoint)

    def _clip(self) -> None:
        """`max_grad_norm` for the first gradient. The Trainer sees to the second."""
        if self.args.max_grad_norm > 0 and self.model is not None:
            clip_grad_norm(self.model.parameters(), self.args.max_grad_norm)


class ChainTrainer(SAMTrainer):
    """A `Trainer` that optimizes with a chain, and serves SAM.

    The schedule comes from the `TrainingArguments`. The rate, the decay, the betas, `eps` and the
    clip come from whichever of the two sets them, and else from the Trainer's defaults. Two values
    that differ raise an error.
    It trains the parameters that the other trainers in its class's bases would. If the chain has
    evaluation weights, it saves those and ends on them. It logs `optimizer.metrics()`.

    Args:
        *args: The `Trainer`'s.
        tx: The chain, with a plain rate. With `fo.adamw()`, this equals the stock `Trainer`.
        compile: As in `fo.Optimizer`.
        step_in_backward: As in `fo.Optimizer`. It needs `max_grad_norm=0`.
        **kwargs: The `Trainer`'s, except for those that give it an optimizer.

    Examples:
        >>> from functorch_optim.integrations.transformers import ChainTrainer
        >>> tx = fo.chain(fo.sam(rho=0.05), fo.adamw(), fo.average_weights())
        >>> trainer = lambda model, args: ChainTrainer(model, args, tx=tx)
    """

    def __init__(
        self,
        *args: Any,
        tx: GradientTransformation,
        compile: bool = False,
        step_in_backward: bool = False,
        **kwargs: Any,
    ) -> None:
        require_transformation("ChainTrainer", tx)
        self._tx = tx
        self._options: dict[str, Any] = {"compile": compile, "step_in_backward": step_in_backward}
        super().__init__(*args, **kwargs)
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            raise ValueError("ChainTrainer builds its optimizer from tx=. Drop the other one.")
        self.add_callback(_EndOnEvalWeights())

    def _chain(self) -> GradientTransformation | None:
        return self._tx

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        model = self.model if model is None else model
        if self.optimizer is None and model is not None:
            stock = self._stock_optimizer(model)
            groups, settings = self._groups_like(stock, model)
            optimizer = Optimizer(groups, self._tx, module=model, **self._options)
            Reconciler(optimizer, self.args, settings).apply()
            self.optimizer = optimizer
        assert self.optimizer is not None
        return self.optimizer

    def _stock_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """What the base classes would build. It has no state yet, and shows their groups."""
        args, self.args = self.args, copy.copy(self.args)
        self.args.optim = OptimizerNames.ADAMW_TORCH
        try:
            return super().create_optimizer(None if model is self.model else model)
        finally:
            self.args, self.optimizer = args, None

    def _groups_like(
        self, stock: torch.optim.Optimizer, model: nn.Module
    ) -> tuple[list[dict[str, Any]], dict[Tensor, Mapping[str, Any]]]:
        """Groups for the chain, and for each parameter the stock group's values."""
        names: dict[Tensor, str] = {}
        for attribute, module in vars(self).items():  # A loss may have parameters of its own.
            if isinstance(module, nn.Module):
                names |= {p: name for name, p in module.named_parameters(attribute)}
        names |= {p: name for name, p in model.named_parameters()}
        decayed = set(self.get_decay_parameter_names(model))
        groups = []
        settings: dict[Tensor, Mapping[str, Any]] = {}
        for index, group in enumerate(stock.param_groups):
            params = [p for p in group["params"] if p.requires_grad]
            named = [(names.get(p, f"group_{index}.{i}"), p) for i, p in enumerate(params)]
            fixed = {k: group[k] for k in ("betas", "eps") if group.get(k) != stock.defaults.get(k)}
            setting = {"lr": group["lr"], **fixed}
            decay = group.get("weight_decay", 0.0)
            # A decay of 0 is either the Trainer's default, or exempts these parameters.
            if decay or (not self.args.weight_decay and all(name in decayed for name, _ in named)):
                setting["weight_decay"] = decay
            else:
                fixed["weight_decay"] = decay
            if named:
                groups.append({"params": named, **fixed})
            settings |= dict.fromkeys(params, setting)
        return groups, settings

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """The `Trainer` by itself saves the evaluation weights only just after an evaluation."""
        if isinstance(optimizer := unwrapped(self.optimizer), Optimizer):
            optimizer.eval()
        super().save_model(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and isinstance(optimizer := unwrapped(self.optimizer), Optimizer):
            if steps_in_backward(optimizer):  # The Trainer has found no gradient to measure.
                logs.pop("grad_norm", None)
            logs |= {f"optimizer/{key}": float(x) for key, x in optimizer.metrics().items()}
        super().log(logs, *args, **kwargs)


class _EndOnEvalWeights(TrainerCallback):
    """It acts before the Trainer loads the best model, which must not be overwritten."""

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_training_stop:
            unwrapped(kwargs["optimizer"]).eval()
