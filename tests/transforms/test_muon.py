"""Muon beyond single matrices: kernels, stacks, blocks, bf16, and the recipe for a whole model."""

import pytest
import torch
import transformers
from torch import nn

import functorch_optim as fo
from functorch_optim.config import from_config

from ..support import EAGER_FORMS, Run, close, random_params, sometimes_absent, trained
from .test_matrix_formulas import noise


def direction(grad, **options):
    tx = fo.scale_by_muon(**options)
    return tx.update(grad, tx.init(grad))[0]


def test_a_kernel_is_the_matrix_of_its_outputs_in_any_layout():
    kernel = torch.randn(40, 3, 2, 5).double()
    expected = direction(kernel.reshape(40, 30)).view_as(kernel)
    close(direction(kernel), expected)
    close(direction(kernel.contiguous(memory_format=torch.channels_last)), expected)


def test_the_unclamped_scale_shrinks_only_a_wide_matrix():
    tall = torch.randn(12, 3).double()
    close(direction(tall, adjust_lr_fn="spectral_unclamped"), direction(tall))
    close(direction(tall.T, adjust_lr_fn="spectral_unclamped"), direction(tall.T) / 2)


@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
def test_each_matrix_of_a_stack_and_each_block_is_treated_by_itself(adjust_lr_fn):
    def alone(x):
        return direction(x, adjust_lr_fn=adjust_lr_fn)

    def in_blocks(x):
        return torch.cat([torch.cat(list(map(alone, row.chunk(2, 1))), 1) for row in x.chunk(3)])

    stack = torch.randn(4, 15, 6).double() * torch.arange(1, 5).view(4, 1, 1)
    for options, each in (({}, alone), ({"blocks": (3, 2)}, in_blocks)):
        ours = direction(stack, adjust_lr_fn=adjust_lr_fn, batch_dims=1, **options)
        close(ours, torch.stack(list(map(each, stack))))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, "not a matrix"),
        ((5, 4), {"batch_dims": 1}, "not a stack of matrices"),
        ((5, 4), {"blocks": (3, 1)}, "cannot be cut"),
    ],
)
def test_a_leaf_that_does_not_fit_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        direction(torch.ones(shape), **options)


@pytest.mark.parametrize("shape", [(64, 64), (32, 128), (128, 32)])
def test_in_bf16_it_is_about_as_near_to_exact_as_torchs(shape):
    grad, weights = torch.randn(shape), nn.Parameter(torch.zeros(shape))
    weights.grad, exact = grad, direction(grad.double())
    torch.optim.Muon([weights], lr=1.0).step()
    ours, theirs = ((x - exact).norm() for x in (direction(grad, bfloat16=True), -weights))
    assert 1e-3 * exact.norm() < ours < 1.5 * theirs


SHAPES = {f"{i}.weight": shape for i, shape in enumerate([(6, 4), (3, 5), (6, 4), (6, 2, 2)] * 2)}


def test_matrices_of_one_shape_iterate_together():
    run = Run("adapter", fo.muon(), random_params(SHAPES)).step()
    with torch.profiler.profile() as profile:
        run.step()
    shapes, iterations, products = 3, 5, 3
    found = [event for event in profile.events() if event.name in ("aten::bmm", "aten::baddbmm")]
    assert len(found) == shapes * iterations * products


@pytest.mark.parametrize("form", EAGER_FORMS[1:])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: fo.chain(fo.clip_by_global_norm(0.5), fo.gsam(), fo.apply_if_finite(tx)),
        lambda tx: fo.chain(fo.named("a", fo.scale_by_muon(ns_steps=1)), fo.sam(), tx),
        lambda tx: fo.with_groups(tx, {"own": fo.Group(fo.glob("2.*"), momentum=0.5, lr=0.3)}),
        lambda tx: fo.chain(fo.compress_state(tx, torch.int8), fo.average_weights()),
    ],
)
def test_together_they_give_the_pure_result(form, wrap):
    tx, params = wrap(fo.muon(0.1)), random_params(SHAPES)
    close(*[trained(each, tx, params, 5, sometimes_absent) for each in (form, "pure")])


def parts_of(tx, model):
    return {row.name: row.group for row in fo.describe(tx, model).rows}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_the_recipe_finds_a_language_models_hidden_matrices(family, tied):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    config = getattr(transformers, family + "Config")(
        **sizes, intermediate_size=8, tie_word_embeddings=tied, bos_token_id=0, eos_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    blocks = model.transformer.h if family == "GPT2" else model.model.layers
    hidden = {param for param in blocks.parameters() if param.ndim == 2}
    expected = {k: "muon" if p in hidden else "adamw" for k, p in model.named_parameters()}
    assert len(hidden) >= 4 and parts_of(fo.muon_with_adamw(), model) == expected


def test_a_weight_that_is_tied_to_the_head_is_not_hidden():
    model = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in ("table", "body", "head")})
    model.head.weight = model.table.weight
    assert parts_of(fo.muon_with_adamw(), model) == {"table.weight": "adamw", "body.weight": "muon"}


def test_with_unknown_names_the_recipe_asks():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 1, bias=False))
    with pytest.raises(ValueError, match=r"Pass head=fo\.glob\(\.\.\.\), such as for '1\.weight'"):
        fo.Optimizer(model, fo.muon_with_adamw())
    config = {"optimizer": {"name": "muon_with_adamw", "head": "1.*", "embeddings": False}}
    for tx in (fo.muon_with_adamw(head=fo.glob("1.*")), from_config(config)):
        assert parts_of(tx, model) == {"0.weight": "muon", "1.weight": "adamw"}


def test_the_recipe_is_muon_beside_adamw_at_one_rate():
    params = random_params({"wte": (6, 4), "mlp.weight": (8, 4), "mlp.bias": (8,), "fc.w": (2, 8)})
    expected = trained(
        "pure", fo.adamw(0.01, betas=(0.9, 0.95), weight_decay=0.1), params, 4, noise
    )
    for_hidden = fo.muon(0.01, adjust_lr_fn="match_rms_adamw")
    alone = fo.partition({"a": (fo.glob("mlp.weight"), for_hidden), "b": (None, fo.sgd())})
    expected["mlp.weight"] = trained("pure", alone, params, 4, noise)["mlp.weight"]
    close(trained("adapter", fo.muon_with_adamw(0.01), params, 4, noise), expected)
