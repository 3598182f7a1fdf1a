import os
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.fsdp import fully_shard

import functorch_optim as fo
from functorch_optim.integrations.lightning import EvalWeightsCallback, SAMCallback

from ..support import (
    batch,
    close,
    headline,
    loss_of,
    network,
    plain_sam_step,
    same,
    torch_headline,
    train,
    weights,
)

# Advice on workers, loggers and hardware, which depends on the machine.
pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning"),
]
BATCHES = 7


class Module(lightning.LightningModule):
    def __init__(self, build, *middle, dtype=torch.float64, skipped=()):
        super().__init__()
        self.net, self.build, self.skipped = network(*middle, dtype=dtype), build, skipped

    def training_step(self, data, batch_idx):
        if batch_idx in self.skipped:
            return None
        loss = loss_of(self.net, [part.to(self.net[0].weight.dtype) for part in data])
        self.log("calls", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", logger=False)
        return {"loss": loss}

    def configure_optimizers(self):
        return self.build(self)


def sam(module):
    return fo.Optimizer(module, headline())


def fit(module, epochs=1, resume=None, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options)
    data = torch.utils.data.DataLoader([batch(t) for t in range(BATCHES)], batch_size=None)
    trainer.fit(module, data, ckpt_path=resume)
    return trainer


def plain_loop(model, accumulated=1, skipped=(), autocast=False):
    optimizer, dtype = torch_headline(model.named_parameters()), model[0].weight.dtype

    def backward(start):
        for t in sorted(set(range(start, min(start + accumulated, BATCHES))) - set(skipped)):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = loss_of(model, batch(t, dtype=dtype))
            (loss / accumulated).backward()

    for start in range(0, BATCHES, accumulated):
        plain_sam_step(optimizer, lambda start=start: backward(start), max_norm=0.5)
    return weights(model)


def test_sophia_takes_its_hessian_from_lightnings_closure():
    tx, model = fo.sophia(0.1, gamma=100.0, update_interval=2), network()
    fit(module := Module(lambda m: fo.Optimizer(m.net, tx)))
    updater = fo.Updater(model, fo.Optimizer(model, tx))
    params = fo.tree.map(torch.clone, fo.detach(dict(model.named_parameters())))
    state = tx.init(params)
    for t in range(BATCHES):
        updater.apply(lambda t=t: loss_of(model, batch(t)))

        def loss(w, t=t):
            return loss_of(lambda x: torch.func.functional_call(model, w, x), batch(t))

        updates, state = tx.update(torch.func.grad(loss)(params), state, params, value_fn=loss)
        params = fo.apply_updates(params, updates)
    for trained in (module.net, model):
        close(fo.detach(dict(trained.named_parameters())), params)


def test_adamw_matches_torchs():
    def scheduled(optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    ours, theirs = (
        Module(lambda m: scheduled(fo.Optimizer(m, fo.adamw()))),
        Module(lambda m: scheduled(torch.optim.AdamW(m.parameters()))),
    )
    for module in (ours, theirs):
        fit(module, 2, accumulate_grad_batches=2, gradient_clip_val=0.3, callbacks=[SAMCallback()])
    close(weights(ours), weights(theirs))


def test_sam_works_through_lightnings_closure():
    module = Module(sam)
    fit(module)
    close(weights(module), plain_loop(network()))


@pytest.mark.parametrize("accumulated", [1, 3])
@pytest.mark.parametrize("scaled", [False, True])
def test_the_callback_matches_a_plain_loop_and_logs_once(accumulated, scaled):
    module = Module(sam)
    # Autocast leaves float64 alone, so this is the scaler's path at full precision.
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] if scaled else []
    trainer = fit(
        module, accumulate_grad_batches=accumulated, callbacks=[SAMCallback()], plugins=plugins
    )
    close(weights(module), plain_loop(network(), accumulated))
    assert trainer.callback_metrics["calls"] == BATCHES


def test_the_callback_under_bf16():
    module = Module(sam, dtype=torch.float32)
    fit(module, accumulate_grad_batches=2, callbacks=[SAMCallback()], precision="bf16-mixed")
    close(weights(module), plain_loop(network(dtype=torch.float32), 2, autocast=True), 1e-5)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_the_callback_when_a_micro_batch_is_skipped():
    module = Module(sam, skipped=(0, 5))
    fit(module, accumulate_grad_batches=3, callbacks=[SAMCallback()])
    close(weights(module), plain_loop(network(), 3, skipped=(0, 5)))


def _scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}


@pytest.mark.parametrize("options", [lambda: {"accumulate_grad_batches": 2}, _scaler])
def test_without_the_callback_a_wrong_sam_is_refused(options):
    module = Module(sam)
    with pytest.raises(ValueError, match=r"functorch_optim\.integrations"):
        fit(module, **options())
    same(weights(module), weights(network()))


class Manual(Module):
    def __init__(self, repeats):
        super().__init__(sam)
        self.automatic_optimization, self.repeats = False, repeats

    def training_step(self, data):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss_of(self.net, data))
        if self.repeats:
            with optimizer.second_pass():
                self.manual_backward(loss_of(self.net, data))
        optimizer.step()


def test_manual_optimization_uses_second_pass():
    module = Manual(repeats=True)
    fit(module)
    close(weights(module), plain_loop(network()))
    with pytest.raises(ValueError, match="computed no gradient"):
        fit(Manual(repeats=False))


def test_a_resume_matches_an_unbroken_run(tmp_path):
    def run(epochs, resume=None):
        module = Module(
            lambda m: fo.Optimizer(m, headline(fo.linear_schedule(0.05, 0.0, 9))),
            torch.nn.BatchNorm1d(7),
        )
        return module, fit(
            module, epochs, resume, accumulate_grad_batches=2, callbacks=[SAMCallback()]
        )

    run(1)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed, unbroken = run(2, tmp_path / "half.ckpt")[0], run(2)[0]
    same(resumed.state_dict(), unbroken.state_dict())
    assert unbroken.net[1].num_batches_tracked == 2 * BATCHES


class Validated(Module):
    def validation_step(self, data, batch_idx):
        self.log("score", loss_of(self.net, data), batch_size=1)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize(
    "tx",
    [fo.schedule_free_adamw(0.1), fo.chain(fo.sam(), fo.sgd(0.1), fo.average_weights(0.9))],
    ids=["schedule-free", "averaged"],
)
def test_the_best_checkpoint_holds_the_scored_weights_and_resumes_exactly(tmp_path, tx):
    data = torch.utils.data.DataLoader([batch(t) for t in range(3)], batch_size=None)

    def fitted(resume=None):
        keeper = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="score", mode="max")
        callbacks = [keeper, EvalWeightsCallback(), SAMCallback()]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, **quiet)
        module = Validated(lambda module: fo.Optimizer(module, tx))
        trainer.fit(module, data, data, ckpt_path=resume)
        return trainer, module, keeper

    model = network()
    optimizer = fo.Optimizer(model, tx)
    for _ in range(3):
        train(model, optimizer)
    optimizer.eval()
    trainer, module, keeper = fitted()
    end = weights(module)
    close(end, weights(model))
    assert "epoch=2" not in keeper.best_model_path
    (scores,) = trainer.validate(module, data, ckpt_path="best", verbose=False)
    assert scores["score"] == pytest.approx(float(keeper.best_model_score))
    same(weights(fitted(keeper.best_model_path)[1]), end)


def test_steps_in_backward_equal_the_usual_ones_and_refuse_a_clip():
    def module(in_backward):
        return Module(
            lambda m: fo.Optimizer(m.parameters(), fo.adamw(), step_in_backward=in_backward)
        )

    usual, early, clipped = module(False), module(True), module(True)
    fit(usual)
    fit(early)
    close(weights(early), weights(usual))
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(clipped, gradient_clip_val=1.0)
    same(weights(clipped), weights(network()))


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_a_sharded_checkpoint_resumes_from_either_mode(tmp_path, in_eval_mode):
    def fitted(epochs, resume=None):
        module = Sharded(lambda m: fo.Optimizer(m, fo.schedule_free_adamw(0.01)))
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(1, 1)
        options = {"callbacks": [EvalWeightsCallback()], "use_distributed_sampler": False}
        trainer = fit(module, epochs, resume, strategy=strategy, **options)
        return trainer, [param.full_tensor() for param in module.parameters()]

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", None, 1, 0)
    try:
        with mock.patch.dict(os.environ):  # Lightning leaves its ranks there.
            trainer, _ = fitted(1)
            if not in_eval_mode:
                trainer.optimizers[0].train()
            trainer.save_checkpoint(tmp_path / "saved")
            same(fitted(2, tmp_path / "saved")[1], fitted(2)[1])
    finally:
        torch.distributed.destroy_process_group()
