import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict as distributed

import functorch_optim as fo
from functorch_optim.integrations.transformers import ChainTrainer, SAMTrainer

from ..support import (
    batch,
    close,
    headline,
    loss_of,
    network,
    plain_sam_step,
    same,
    torch_headline,
    weights,
)

X, Y = batch(size=24)
ROWS = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": loss_of(self.net, (x, labels))}


def fit(folder, model, tx=None, trainer=transformers.Trainer, data=ROWS, resume=None, **options):
    defaults = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "weight_decay": 0.1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    }
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(folder, **{**defaults, **quiet, **options})
    chosen = {"optimizer_cls_and_kwargs": tx and (fo.Optimizer, {"tx": tx, "module": model})}
    chosen = {"tx": tx} if ChainTrainer in getattr(trainer, "__mro__", ()) else chosen
    trainer(model, arguments, train_dataset=data, eval_dataset=ROWS[:4], **chosen).train(resume)
    return weights(model)


def test_the_chain_gives_the_base_rate_and_the_arguments_schedule_and_decay(tmp_path):
    shared = {
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "gradient_accumulation_steps": 2,
        "weight_decay": 0.3,
    }
    ours = fit(
        tmp_path, Regressor(), fo.adamw(0.05, weight_decay=0.001), learning_rate=123.0, **shared
    )
    close(ours, fit(tmp_path, Regressor(), optim="adamw_torch", learning_rate=0.05, **shared))


def test_adamw_8bit_serves_the_stock_trainer_and_resumes(tmp_path):
    def trainer(*args, optimizer_cls_and_kwargs, **options):
        chosen = fo.optim.AdamW8bit, {"lr": 0.05, "min_8bit_size": 8}
        return transformers.Trainer(*args, optimizer_cls_and_kwargs=chosen, **options)

    saving = {"trainer": trainer, "save_strategy": "steps", "save_steps": 2}
    ours = fit(tmp_path, Regressor(), **saving)
    saved = torch.load(tmp_path / "checkpoint-2/optimizer.pt", weights_only=True)
    assert saved["state"][0]["exp_avg_codes"].dtype == torch.int8
    close(fit(tmp_path, Regressor(), resume=str(tmp_path / "checkpoint-2"), **saving), ours)
    close(ours, fit(tmp_path, Regressor(), optim="adamw_torch", learning_rate=0.05), 0.02)


def test_the_stock_trainers_decay_of_zero_does_not_replace_the_chains(tmp_path):
    with pytest.raises(ValueError, match=r"TrainingArguments\(weight_decay"):
        fit(tmp_path, Regressor(), fo.adamw(weight_decay=0.1), weight_decay=0.0)


def _chain_trainer(folder, tx, trainer=ChainTrainer, **options):
    """Unlike `fit`, it sets nothing that a chain may set."""
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    run = {"max_steps": 4, "save_strategy": "no", "train_sampling_strategy": "sequential"}
    arguments = transformers.TrainingArguments(folder, **quiet, **run, **options)
    chosen = {"tx": tx} if trainer is ChainTrainer else {"optimizer_cls_and_kwargs": tx}
    return trainer(Regressor(), arguments, train_dataset=ROWS, **chosen)


def _trained(trainer):
    trainer.train()
    return weights(trainer.model)


def _clipped(bound, tx):
    return fo.chain(fo.clip_by_global_norm(bound), tx)


# A chain that sets one value, and the arguments that say the same.
_SETTINGS = [
    (fo.adamw(1e-3), {"learning_rate": 1e-3}),
    (fo.adamw(weight_decay=0.3), {"weight_decay": 0.3}),
    (fo.adamw(betas=(0.5, 0.999)), {"adam_beta1": 0.5}),
    (fo.adamw(betas=(0.9, 0.5)), {"adam_beta2": 0.5}),
    (fo.adamw(eps=0.1), {"adam_epsilon": 0.1}),
    (_clipped(99.0, fo.adamw()), {"max_grad_norm": 99.0}),
]


@pytest.mark.parametrize(("tx", "options"), _SETTINGS)
def test_a_value_takes_effect_whichever_side_sets_it(tmp_path, tx, options):
    def stock(**options):
        return _chain_trainer(tmp_path, None, transformers.Trainer, optim="adamw_torch", **options)

    expected = _trained(stock(**options))
    assert not torch.allclose(expected[0], _trained(stock())[0], 0, 1e-8)
    close(_trained(_chain_trainer(tmp_path, tx)), expected)
    close(_trained(_chain_trainer(tmp_path, fo.adamw(), **options)), expected)
    close(_trained(_chain_trainer(tmp_path, tx, **options)), expected)


@pytest.mark.parametrize(("tx", "options"), _SETTINGS)
def test_two_values_that_differ_are_refused_even_if_one_equals_a_default(tmp_path, tx, options):
    (name,) = options
    as_typed = float(repr(getattr(transformers.TrainingArguments, name)))
    with pytest.raises(ValueError, match=f"TrainingArguments sets {name}=.* and the chain sets"):
        _chain_trainer(tmp_path, tx, **{name: as_typed}).train()


def test_a_rate_that_a_part_or_a_group_sets_stays_beside_the_trainers(tmp_path):
    parts = {"first": (fo.glob("net.0.*"), fo.adamw(0.5)), "rest": (None, fo.adamw())}
    groups = {"bias": fo.Group(fo.glob("net.2.bias"), lr=0.25)}
    trainer = _chain_trainer(
        tmp_path, fo.with_groups(fo.partition(parts), groups), learning_rate=0.1
    )
    rates = {}
    for group in trainer.create_optimizer().param_groups:
        rates |= dict.fromkeys(group["param_names"], group["lr"])
    assert [rates[name] for name, _ in trainer.model.named_parameters()] == [0.5, 0.5, 0.1, 0.25]


def test_what_the_trainer_would_defeat_is_refused_before_a_weight_moves(tmp_path):
    given = fo.Optimizer, {"tx": fo.adamw(0.1)}
    early = fo.Optimizer, {"tx": fo.adamw(), "step_in_backward": True}
    in_parts = {"max_grad_norm": 0.0, "gradient_accumulation_steps": 2}
    for trainer, message in [
        (_chain_trainer(tmp_path, fo.skip_spikes(fo.adamw())), "hide the spikes"),
        (_chain_trainer(tmp_path, given, SAMTrainer, learning_rate=0.5), "does not reach"),
        (_chain_trainer(tmp_path, early, SAMTrainer, **in_parts), "gradient_accumulation_steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.train()
        same(weights(trainer.model), weights(network()))


def test_the_stock_trainers_clip_after_steps_in_backward_is_refused(tmp_path):
    early = fo.Optimizer, {"tx": fo.adamw(), "step_in_backward": True}
    with pytest.raises(ValueError, match="use ChainTrainer"):
        _chain_trainer(tmp_path, early, transformers.Trainer).train()


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (headline(), r"functorch_optim\.integrations"),
        (fo.adamw(fo.constant_schedule(0.1)), "two schedules"),
    ],
)
def test_what_the_stock_trainer_would_get_wrong_is_refused(tmp_path, tx, message):
    with pytest.raises(ValueError, match=message):
        fit(tmp_path, Regressor(), tx)


@pytest.mark.parametrize("accumulated", [1, 3])
@pytest.mark.parametrize("clipper", ["chain", "trainer"])
def test_sam_matches_a_plain_loop(tmp_path, accumulated, clipper):
    model, size = network(), 4 * accumulated
    optimizer = torch_headline(model.named_parameters())
    for t in range(6):
        rows = slice(t * size % 24, t * size % 24 + size)
        plain_sam_step(
            optimizer, lambda rows=rows: loss_of(model, (X[rows], Y[rows])).backward(), max_norm=0.5
        )
    tx, bound = (
        (headline(), 0.0) if clipper == "chain" else (fo.chain(fo.sam(), fo.adamw(1e-2)), 0.5)
    )
    ours = fit(
        tmp_path,
        Regressor(),
        tx,
        SAMTrainer,
        lr_scheduler_type="constant",
        max_grad_norm=bound,
        gradient_accumulation_steps=accumulated,
    )
    close(ours, weights(model))


@pytest.mark.parametrize(
    "tx", [headline(), fo.schedule_free_adamw(weight_decay=0.1)], ids=["sam", "schedule-free"]
)
def test_a_language_model_with_dropout_resumes_like_an_unbroken_run(tmp_path, tx):
    tokens = torch.randint(20, (32, 6))
    rows = [{"input_ids": row, "labels": row} for row in tokens]

    def run(resume=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=20,
            n_positions=8,
            n_embd=8,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
        options = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
        return fit(
            tmp_path, transformers.GPT2LMHeadModel(config), tx, SAMTrainer, rows, resume, **options
        )

    unbroken = run()
    same(run(str(tmp_path / "checkpoint-3")), unbroken)


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_the_chain_trainer_with_adamw_is_the_stock_trainer(tmp_path, decay):
    shared = {"learning_rate": 0.05, "weight_decay": decay, "warmup_steps": 2}
    ours = fit(tmp_path, Regressor(), fo.adamw(), ChainTrainer, **shared)
    close(ours, fit(tmp_path, Regressor(), optim="adamw_torch", **shared))


def test_steps_in_backward_equal_the_usual_ones_and_refuse_a_clip(tmp_path):
    def trained(in_backward, bound):
        model = Regressor()
        optimizer = fo.Optimizer(model, fo.adamw(0.05), step_in_backward=in_backward)

        def trainer(*args, optimizer_cls_and_kwargs, **options):
            return SAMTrainer(*args, optimizers=(optimizer, None), **options)

        return fit(tmp_path, model, trainer=trainer, max_grad_norm=bound)

    close(trained(True, 0.0), trained(False, 0.0))
    with pytest.raises(ValueError, match="max_grad_norm=0"):
        trained(True, 1.0)


def test_the_chain_trainer_serves_sam_and_keeps_what_a_group_sets(tmp_path):
    def tx():
        head = fo.Group(fo.glob("net.2.*"), lr=fo.times(3))
        own = fo.Group(fo.glob("net.0.weight"), weight_decay=0.7)
        return fo.with_groups(fo.chain(fo.sam(), fo.adamw()), {"head": head, "own": own})

    shared = {"lr_scheduler_type": "constant", "max_grad_norm": 0.0, "learning_rate": 0.02}
    ours, model = fit(tmp_path, Regressor(), tx(), ChainTrainer, **shared), network()
    settings = [(0.02, 0.7), (0.02, 0.0), (0.06, 0.1), (0.06, 0.0)]
    pairs = zip(model.parameters(), settings, strict=True)
    optimizer = torch.optim.AdamW(
        [{"params": p, "lr": a, "weight_decay": b} for p, (a, b) in pairs]
    )
    for data in zip(X.split(4), Y.split(4), strict=True):
        plain_sam_step(optimizer, lambda data=data: loss_of(model, data).backward())
    close(ours, weights(model))


def test_the_chain_trainer_ends_on_the_evaluation_weights_and_resumes(tmp_path):
    averaged = fo.chain(fo.sgd(), fo.average_weights(0.5))
    shared = {"lr_scheduler_type": "constant", "max_grad_norm": 0.0, "learning_rate": 0.1}
    shared |= {"weight_decay": 0.0, "save_strategy": "steps", "save_steps": 4}
    shared |= {"eval_strategy": "steps", "eval_steps": 4}
    model = network()
    optimizer = fo.Optimizer(model, fo.chain(fo.sgd(0.1), fo.average_weights(0.5)))
    for data in zip(X.split(4), Y.split(4), strict=True):
        optimizer.zero_grad()
        loss_of(model, data).backward()
        optimizer.step()
    optimizer.eval()
    for resume in (None, str(tmp_path / "checkpoint-4")):
        ours = fit(tmp_path, Regressor(), averaged, ChainTrainer, resume=resume, **shared)
        close(ours, weights(model))
    unevaluated = shared | {"eval_strategy": "no"}
    close(fit(tmp_path, Regressor(), averaged, ChainTrainer, **unevaluated), weights(model))


def test_the_chain_trainer_leaves_the_best_model_in_place(tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "learning_rate": 0.01}
    tx = fo.chain(fo.sgd(), fo.average_weights(0.5))
    best = fit(tmp_path, Regressor(), tx, ChainTrainer, **options)
    saved = safetensors.torch.load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    same(best, [saved[name] for name, _ in Regressor().named_parameters()])


def test_the_chain_trainer_names_what_it_cannot_honour(tmp_path):
    with pytest.raises(ValueError, match="Give the chain a plain rate"):
        fit(tmp_path, Regressor(), fo.adamw(fo.constant_schedule(0.1)), ChainTrainer)
    with pytest.raises(ValueError, match="add_decayed_weights"):
        fit(tmp_path, Regressor(), fo.yogi(0.1), ChainTrainer)
    with pytest.raises(ValueError, match="sets adam_beta2, but no stage reads it"):
        fit(tmp_path, Regressor(), fo.sgd(), ChainTrainer, adam_beta2=0.95)


FLOORS = {
    "polynomial": {"lr_end": 2e-2},
    "cosine_with_min_lr": {"min_lr": 1e-2},
    "cosine_warmup_with_min_lr": {"min_lr": 1e-2},
    "warmup_stable_decay": {"num_decay_steps": 2, "min_lr_ratio": 0.1},
    "reduce_lr_on_plateau": {"mode": "max", "patience": 0, "min_lr": 1e-2},
}


@pytest.mark.parametrize("kind", [kind.value for kind in transformers.SchedulerType])
@pytest.mark.sampled(4)
def test_the_chain_trainer_is_the_stock_trainer_under_every_schedule(tmp_path, kind):
    shared = {"learning_rate": 0.05, "warmup_steps": 2, "lr_scheduler_type": kind}
    shared |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    shared |= {"lr_scheduler_kwargs": FLOORS.get(kind, {})}
    ours = fit(tmp_path, Regressor(), fo.adamw(), ChainTrainer, **shared)
    close(ours, fit(tmp_path, Regressor(), optim="adamw_torch", **shared))


class WithAHead(transformers.Trainer):
    """As in sentence-transformers, its loss has a parameter, which has a rate of its own."""

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        self.loss = torch.nn.PReLU().double()
        cls, options = super().get_optimizer_cls_and_kwargs(args, model)
        groups = [
            {"params": list(self.model.parameters()), "weight_decay": args.weight_decay},
            {"params": list(self.loss.parameters()), "weight_decay": 0.0, "lr": 0.2},
        ]
        return cls, {**options, "optimizer_dict": groups}

    def compute_loss(self, model, inputs, *args, **kwargs):
        return self.loss(model.net(inputs["x"]) - inputs["labels"]).square().mean()


class WithItsOwnOptimizer(transformers.Trainer):
    def create_optimizer(self):
        first, *rest = self.model.parameters()
        groups = [{"params": [first], "lr": 0.2, "betas": (0.5, 0.9)}, {"params": rest[:-1]}]
        self.optimizer = torch.optim.AdamW(groups, self.args.learning_rate, weight_decay=0.3)
        return self.optimizer


@pytest.mark.parametrize("other", [WithAHead, WithItsOwnOptimizer])
def test_the_chain_trainer_trains_what_another_trainer_would(tmp_path, other):
    both = type("Both", (ChainTrainer, other), {})
    tx = fo.adamw(mask=~fo.glob("loss.*", optional=other is not WithAHead))
    ours = fit(tmp_path, Regressor(), tx, both, learning_rate=0.05)
    close(ours, fit(tmp_path, Regressor(), None, other, learning_rate=0.05, optim="adamw_torch"))


def test_the_chain_trainer_steps_in_backward_and_logs_the_metrics(tmp_path):
    class Early(ChainTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, step_in_backward=True, **kwargs)

    tx = fo.chain(fo.track_norms("norm"), fo.adamw())
    shared = {"max_grad_norm": 0.0, "logging_steps": 1, "save_strategy": "steps", "save_steps": 6}
    usual = fit(tmp_path, Regressor(), tx, ChainTrainer, **shared)
    close(fit(tmp_path, Regressor(), tx, Early, **shared), usual)
    first = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())["log_history"][0]
    loss_of(model := network(), (X[:4], Y[:4])).backward()
    assert first["optimizer/norm/net.0.bias"] == pytest.approx(float(model[0].bias.grad.norm()))
    assert "grad_norm" not in first
    with pytest.raises(ValueError, match="max_grad_norm=0"):
        fit(tmp_path, Regressor(), tx, Early)


def test_the_chain_trainer_saves_the_evaluation_weights_with_or_without_an_evaluation(tmp_path):
    tx, saved = fo.chain(fo.adamw(), fo.average_weights(0.5)), []
    for strategy in ("no", "steps"):
        options = {"save_strategy": "steps", "save_steps": 4, "eval_steps": 4}
        fit(tmp_path, Regressor(), tx, ChainTrainer, eval_strategy=strategy, **options)
        saved.append(
            safetensors.torch.load((tmp_path / "checkpoint-4/model.safetensors").read_bytes())
        )
    same(*saved)


class WithShardedFiles(transformers.Trainer):
    """It saves and loads the optimizer as Accelerate does under FSDP2, which needs a GPU."""

    def _state(self):
        return {
            "optimizer": distributed.get_optimizer_state_dict(self.model, self.optimizer.optimizer)
        }

    def _save_optimizer_and_scheduler(self, output_dir):
        dcp.save(self._state(), checkpoint_id=f"{output_dir}/optimizer_0")

    def _load_optimizer_and_scheduler(self, checkpoint):
        if checkpoint is not None:
            dcp.load(state := self._state(), checkpoint_id=f"{checkpoint}/optimizer_0")
            distributed.set_optimizer_state_dict(
                self.model, self.optimizer.optimizer, state["optimizer"]
            )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")
def test_a_sharded_checkpoint_from_eval_mode_resumes(tmp_path):
    assert hasattr(transformers.Trainer, "_load_optimizer_and_scheduler")
    both, tx = type("Both", (ChainTrainer, WithShardedFiles), {}), fo.schedule_free_adamw()
    options = {"save_strategy": "steps", "save_steps": 4, "lr_scheduler_type": "constant"}
    unbroken = fit(tmp_path, Regressor(), tx, both, **options)
    resume = str(tmp_path / "checkpoint-4")
    same(fit(tmp_path, Regressor(), tx, both, resume=resume, **options), unbroken)
