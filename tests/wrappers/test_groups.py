"""Selectors, groups, parts, freezing, layer decay and `describe`."""

import re

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import functorch_optim as fo

from ..support import (
    EAGER_FORMS,
    FORMS,
    Run,
    close,
    network,
    random_params,
    same,
    torch_trained,
    trained,
)

SHAPES = {
    "embed.weight": (6, 3),
    "h.0.weight": (3, 3),
    "h.0.bias": (3,),
    "h.1.weight": (3, 3),
    "head.weight": (2, 3),
    "head.bias": (2,),
}
PARAMS = random_params(SHAPES)
HEAD, BIAS = fo.glob("head.*"), fo.glob("*.bias")
pytestmark = pytest.mark.usefixtures("separate_kernels")


def by_hand(named, kind, values, **defaults):
    """One torch group a parameter, with the values that `values(name)` gives."""
    return kind([{"params": [p], **values(name)} for name, p in named.items()], **defaults)


def clip_each(bound, *parts):
    return lambda named: [
        nn.utils.clip_grad_norm_([p for n, p in named.items() if part(n)], bound) for part in parts
    ]


@pytest.mark.parametrize("form", FORMS)
def test_groups_match_torchs_and_the_clip_stays_global(form):
    tx = fo.with_groups(
        fo.chain(
            fo.clip_by_global_norm(0.3),
            fo.adamw(fo.linear_schedule(0.1, 0.0, 10), weight_decay=0.2),
        ),
        {
            "head": fo.Group(HEAD, lr=fo.times(3), betas=(0.5, 0.9), amsgrad=True),
            "bias": fo.Group(BIAS, weight_decay=0.0, eps=fo.times(1e5)),
        },
    )

    def values(name):
        if name.startswith("head"):
            return {"lr": 0.3, "betas": (0.5, 0.9), "amsgrad": True}
        return {"weight_decay": 0.0, "eps": 1e-3} if name.endswith("bias") else {}

    def reference(named):
        optimizer = by_hand(named, torch.optim.AdamW, values, lr=0.1, weight_decay=0.2)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 10)

    run = Run(form, tx, PARAMS).step(times=6)
    close(
        run.params, torch_trained(reference, PARAMS, before_step=clip_each(0.3, lambda name: True))
    )
    rates = {key: float(value) for key, value in run.metrics().items() if key.startswith("lr")}
    assert rates == pytest.approx({"lr/head": 0.15, "lr/bias": 0.05, "lr/default": 0.05})


def test_groups_and_parts_become_named_param_groups():
    def layout(tx):
        return [
            (g["name"], g["lr"], len(g["params"]))
            for g in Run("adapter", tx, PARAMS).optimizer.param_groups
        ]

    groups = {"head": fo.Group(HEAD, lr=0.5), "none": fo.Group(fo.glob("x", optional=True), lr=0.2)}
    assert layout(fo.with_groups(fo.sgd(0.1), groups)) == [
        ("head", 0.5, 2),
        ("none", 0.2, 0),
        ("default", 0.1, 4),
    ]
    parts = fo.partition(
        {"bias": (BIAS, fo.adam(0.2)), "rest": (None, fo.with_groups(fo.sgd(0.1), groups))}
    )
    assert layout(parts) == [("bias", 0.2, 2), ("rest/head", 0.5, 1), ("rest/default", 0.1, 3)]


@pytest.mark.parametrize("form", FORMS)
def test_a_parts_norm_spans_only_the_part(form):
    clip = fo.clip_by_global_norm(0.3)
    tx = fo.partition(
        {
            "head": (HEAD, fo.chain(clip, fo.adam(0.1))),
            "rest": (None, fo.chain(clip, fo.sgd(0.2, momentum=0.9))),
        }
    )

    def reference(named):
        head, rest = (
            [p for n, p in named.items() if n.startswith("head") == side] for side in (True, False)
        )
        return torch.optim.Adam(head, 0.1), torch.optim.SGD(rest, 0.2, 0.9)

    clips = clip_each(
        0.3, lambda name: name.startswith("head"), lambda name: not name.startswith("head")
    )
    run = Run(form, tx, PARAMS).step(times=6)
    close(run.params, torch_trained(reference, PARAMS, before_step=clips))
    assert set(run.metrics()) == {"lr/head", "lr/rest", "grad_norm/head", "grad_norm/rest"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", [0, 3])
def test_frozen_leaves_stand_still_and_count_in_no_norm(form, place):
    stages = [fo.clip_by_global_norm(0.3), fo.sam(), fo.adamw(0.1)]
    rest = trained(
        "pure", fo.chain(*stages), {k: w for k, w in PARAMS.items() if k.startswith("head")}
    )
    stages.insert(place, fo.freeze(~HEAD))
    close(trained(form, fo.chain(*stages), PARAMS), {**PARAMS, **rest})


LAYERED = fo.with_layer_decay(
    fo.adamw(0.1), 0.5, embeddings=fo.glob("embed.*"), blocks=r"^h\.(\d+)"
)
FACTORS = {"embed": 0.125, "h.0": 0.25, "h.1": 0.5, "head": 1.0}


def layer_factor(name):
    return FACTORS[name.rpartition(".")[0]]


@pytest.mark.parametrize("form", FORMS)
def test_layer_decay_matches_hand_made_groups(form):
    expected = torch_trained(
        lambda named: by_hand(named, torch.optim.AdamW, lambda n: {"lr": 0.1 * layer_factor(n)}),
        PARAMS,
    )
    close(trained(form, LAYERED, PARAMS), expected)


def test_layer_decay_holds_under_a_scheduler_that_sets_absolute_rates():
    def reference(named):
        optimizer = by_hand(named, torch.optim.AdamW, lambda name: {})
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [0.2 * layer_factor(name) for name in named], 10
        )

    run = Run("adapter", LAYERED, PARAMS)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.2, 10)
    for _ in range(6):
        run.step()
        scheduler.step()
    close(run.params, torch_trained(reference, PARAMS))


def test_blocks_are_ordered_as_numbers_by_stage_then_block():
    names = ["s.0.b.2.w", "s.0.b.10.w", "s.1.b.0.w", "stem", "head"]
    tx = fo.with_layer_decay(
        fo.sgd(1.0), 0.5, embeddings=fo.glob("stem"), blocks=r"s\.(\d+)\.b\.(\d+)"
    )
    rates = {row.name: row.lr for row in fo.describe(tx, dict.fromkeys(names, torch.ones(1))).rows}
    assert [rates[name] for name in names] == ["0.125", "0.25", "0.5", "0.0625", "1"]


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: fo.with_groups(fo.adam(), {"a": fo.Group(HEAD, beta=0.5)}),
            "Did you mean 'betas'",
        ),
        (lambda: fo.with_groups(fo.adam(), {"a": fo.Group(HEAD, lr=-1)}), "lr must be in"),
        (
            lambda: fo.with_groups(fo.adam(), {"a": fo.Group(HEAD, betas=fo.times(2))}),
            "must be in [0, 1)",
        ),
        (lambda: fo.with_groups(fo.adam(), {"default": fo.Group(HEAD)}), "Rename it"),
        (
            lambda: fo.with_groups(fo.adam(fo.constant_schedule(1)), {"a": fo.Group(HEAD, lr=0.1)}),
            "fo.times",
        ),
        (
            lambda: fo.with_groups(
                fo.partition({"a": (HEAD, fo.sgd()), "b": (None, fo.adam())}),
                {"c": fo.Group(HEAD, eps=1.0)},
            ),
            "no stage reads it",
        ),
        (
            lambda: fo.with_groups(fo.prodigy(), {"a": fo.Group(HEAD, betas=(0.9, 0.9))}),
            "whole tree",
        ),
        (
            lambda: fo.partition({"a": (HEAD, fo.sgd())}),
            "No part of the partition takes 'embed.weight'",
        ),
        (lambda: fo.partition({"a": (None, fo.sgd()), "b": (HEAD, fo.sgd())}), "must come last"),
        (lambda: fo.partition({"a": (None, fo.chain(fo.sam(), fo.sgd()))}), "inside a partition"),
        (lambda: fo.with_layer_decay(fo.sgd(), 0.5, embeddings=HEAD, blocks="h.*"), "must capture"),
        (
            lambda: fo.with_layer_decay(fo.sgd(), 0.5, embeddings=HEAD, blocks=r"layer\.(\d+)"),
            "Nearest names",
        ),
        (
            lambda: fo.with_layer_decay(fo.scale_by_adam(), 0.5, embeddings=HEAD, blocks=r"(\d)"),
            "learning rate inside",
        ),
    ],
)
def test_mistakes_are_named(form, build, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Run(form, build(), PARAMS)


def chosen(mask, params):
    return [row.name for row in fo.describe(fo.freeze(mask), params).rows if row.stages]


def test_selectors_and_masks():
    model = network(nn.LayerNorm(7))
    assert chosen(fo.glob("bias", optional=True), model) == []
    assert chosen(fo.regex("bias") & ~fo.glob("0.*"), model) == ["1.bias", "3.bias"]
    assert chosen(fo.min_ndim(2) | fo.instance_of(model, nn.LayerNorm), model) == [
        "0.weight",
        "1.weight",
        "1.bias",
        "3.weight",
    ]
    tree = {"a": {"x": torch.ones(1), "y": torch.ones(1)}, "b": [torch.ones(2)]}
    assert chosen({"a": True, "b": [False]}, tree) == ["a.x", "a.y"]
    assert chosen(lambda params: {"a": False, "b": len(params["b"]) == 1}, tree) == ["b.0"]


def test_a_real_child_called_module_keeps_its_name():
    model = nn.DataParallel(nn.ModuleDict({"module": nn.Linear(2, 2)}))
    assert chosen(fo.glob("module.bias"), model) == ["module.bias"]


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    return model, model.transformer.h


def bert():
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
    )
    model = transformers.BertForMaskedLM(config)
    return model, model.bert.encoder.layer


def recipe(no_decay, embeddings, blocks, tied):
    tx = fo.with_groups(
        fo.sgd(1.0, weight_decay=0.5, mask=~fo.glob(*no_decay)),
        {"tied": fo.Group(fo.glob(tied), lr=fo.times(3))},
    )
    return fo.with_layer_decay(tx, 0.5, embeddings=fo.glob(*embeddings), blocks=blocks)


RECIPES = {
    gpt2: (
        recipe(
            ["*.bias", "transformer.*ln_*"],
            ["transformer.w?e.*"],
            r"^transformer\.h\.(\d+)\.",
            "lm_head.weight",
        ),
        {
            "transformer.wte.weight": (3 / 8, 0.5),
            "transformer.wpe.weight": (1 / 8, 0.5),
            "transformer.h.0.ln_1.weight": (1 / 4, 0),
            "transformer.h.1.mlp.c_fc.weight": (1 / 2, 0.5),
            "transformer.ln_f.bias": (1, 0),
        },
    ),
    bert: (
        recipe(
            ["*.bias", "*.LayerNorm.*"],
            ["bert.embeddings.*"],
            r"^bert\.encoder\.layer\.(\d+)\.",
            "cls.predictions.decoder.weight",
        ),
        {
            "bert.embeddings.word_embeddings.weight": (3 / 8, 0.5),
            "bert.embeddings.LayerNorm.weight": (1 / 8, 0),
            "bert.encoder.layer.0.output.dense.weight": (1 / 4, 0.5),
            "bert.encoder.layer.1.output.dense.bias": (1 / 2, 0),
            "cls.predictions.transform.dense.weight": (1, 0.5),
        },
    ),
}


def each_block(wrap):
    def wrapper(model, blocks):
        for i, block in enumerate(blocks):
            blocks[i] = wrap(block)
        return model

    return wrapper


WRAPPERS = {
    "ddp": lambda model, blocks: nn.parallel.DistributedDataParallel(model),
    "compiled": lambda model, blocks: torch.compile(model),
    "compiled blocks": each_block(torch.compile),
    "checkpointed blocks": each_block(checkpoint_wrapper),
    "all": lambda model, blocks: torch.compile(
        nn.parallel.DistributedDataParallel(each_block(checkpoint_wrapper)(model, blocks))
    ),
}


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("build", RECIPES)
@pytest.mark.usefixtures("process_group")
def test_one_recipe_treats_the_same_tensors_alike_under_every_wrapper(build):
    tx, expected = RECIPES[build]

    def stepped(wrap):
        model, blocks = build()
        named = dict(model.named_parameters())
        optimizer = fo.Optimizer(wrap(model, blocks), tx)
        for param in named.values():
            nn.init.ones_(param).grad = torch.ones_like(param)
        optimizer.step()
        return {name: param.flatten()[0].item() for name, param in named.items()}

    plain = stepped(lambda model, blocks: model)
    assert {name: plain[name] for name in expected} == {
        name: 1 - lr * (1 + decay) for name, (lr, decay) in expected.items()
    }
    for wrap in WRAPPERS.values():
        assert stepped(wrap) == plain


def test_a_tied_weight_is_taken_by_any_alias_but_not_by_two_groups():
    model, head, embedding = gpt2()[0], fo.glob("lm_head.*"), fo.glob("*.wte.*")
    assert chosen(head, model) == ["transformer.wte.weight"]
    assert "transformer.wte.weight" not in chosen(~head, model)
    for tx in (
        fo.with_groups(
            fo.sgd(), {"out": fo.Group(head, lr=1.0), "in": fo.Group(embedding, lr=2.0)}
        ),
        fo.partition(
            {"out": (head, fo.sgd()), "in": (embedding, fo.adam()), "rest": (None, fo.sgd())}
        ),
    ):
        with pytest.raises(
            ValueError, match=r"'transformer.wte.weight' and 'lm_head.weight' are one tied weight"
        ):
            fo.Optimizer(model, tx)
    overlapping = {
        "both": fo.Group(head | embedding, lr=1.0),
        "matrices": fo.Group(fo.min_ndim(2), lr=2.0),
    }
    same(
        fo.Optimizer(model, fo.with_groups(fo.sgd(), overlapping)).param_groups[0]["params"],
        [model.lm_head.weight],
    )


def test_describe_shows_what_each_parameter_gets():
    tx = fo.chain(
        fo.freeze(fo.glob("embed.*")),
        fo.sam(mask=HEAD),
        fo.adamw(fo.constant_schedule(1), mask=~BIAS),
    )
    tx = fo.with_groups(tx, {"head": fo.Group(HEAD, lr=fo.times(10), weight_decay=0.5)})
    lines = [re.split(r"\s{2,}", line) for line in str(fo.describe(tx, PARAMS)).splitlines()]
    assert lines[0] == ["name", "shape", "values", "group", "lr", "decay", "stages"]
    assert lines[2] == ["embed.weight", "6x3", "18", "default", "-", "-", "frozen"]
    assert lines[3] == [
        "h.0.bias",
        "3",
        "3",
        "default",
        "schedule",
        "-",
        "scale_by_adam > scale_by_learning_rate",
    ]
    assert lines[7][:6] == ["head.weight", "2x3", "6", "head", "10 x schedule", "0.5"]
    assert lines[7][6].startswith("sam > scale_by_adam > add_decayed_weights")
    assert [line[0] for line in lines[9:14]] == [
        "total: 6 tensors, 47 values",
        "group default: 4 tensors, 39 values",
        "group head: 2 tensors, 8 values",
        "decayed: 3 tensors, 24 values",
        "frozen: 1 tensor, 18 values",
    ]


def test_describe_keeps_names_as_text_in_a_notebook():
    page = fo.describe(fo.sgd(), {"<b>&$x$": torch.ones(1)})._repr_html_()
    assert "&lt;b&gt;&amp;$x$" in page
    assert "<b>" not in page


@pytest.mark.parametrize("name", ["h.{}.weight", "w{}x"])
@pytest.mark.parametrize("rates", [False, True])
def test_describe_summarises_a_thousand_parameters(name, rates):
    params = {name.format(i): torch.ones(2, 3) for i in range(1000)}
    tx = fo.sgd({key: i / 1000 for i, key in enumerate(params)} if rates else 0.1)
    summary = str(fo.describe(tx, params))
    assert len(summary.splitlines()) < 70
    assert "total: 1,000 tensors, 6,000 values" in summary
    assert len(str(fo.describe(tx, params, full=True)).splitlines()) > 1000
