"""Fused experts, routers and tables, on tiny configs of real models."""

import copy

import pytest
import torch
import transformers
from torch import nn

import functorch_optim as fo

from ..support import EAGER_FORMS, close, random_params, trained

TINY = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 24}
TINY |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
# For each model: its options, and the last two parts of the names that are not hidden matrices.
MODELS = {
    "mixtral": ({**ATTENTION, "num_local_experts": 4}, {"gate.weight"}),
    "qwen3_moe": ({**ATTENTION, "num_experts": 32, "moe_intermediate_size": 8}, {"gate.weight"}),
    "qwen2_moe": (
        {**ATTENTION, "num_experts": 4, "moe_intermediate_size": 8},
        {"gate.weight", "shared_expert_gate.weight"},
    ),
    "gpt_oss": (
        {**ATTENTION, "num_local_experts": 4, "head_dim": 8},
        {"router.weight", "experts.gate_up_proj_bias", "experts.down_proj_bias"},
    ),
    "mamba": ({}, {"mixer.A_log"}),
}
RULES = {
    "muon": lambda **options: fo.muon(0.1, **options),
    "soap": lambda **options: fo.soap(0.1, precondition_frequency=2, **options),
    "normuon": lambda **options: fo.normuon(0.1, **options),
    "shampoo": lambda **options: fo.shampoo(0.1, precondition_frequency=2, block_size=3, **options),
    "galore": lambda **options: fo.galore(0.1, rank=2, update_proj_gap=2, **options),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_expert_is_a_matrix_and_routers_go_to_adamw(name):
    options, not_hidden = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **TINY, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).double()
    tx, params = (
        fo.muon_with_adamw(1.0, weight_decay=0.0),
        fo.detach(dict(model.named_parameters())),
    )
    rows = [row for row in fo.describe(tx, model).rows if len(row.shape) > 1 and ".0." in row.name]
    assert {".".join(r.name.split(".")[-2:]) for r in rows if r.group == "adamw"} == not_hidden

    grads = {key: torch.randn_like(w) for key, w in params.items()}
    if model.config.tie_word_embeddings:  # Without the model, nothing shows the head.
        tx = fo.muon_with_adamw(1.0, weight_decay=0.0, head=False)
    updates = tx.update(grads, tx.init(params), params)[0]
    alone = fo.muon(1.0, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    stacks = [row.name for row in rows if len(row.shape) == 3 and "experts" in row.name]
    assert len(stacks) == 2 * (name != "mamba")
    for key in stacks:
        for grad, update in zip(grads[key], updates[key], strict=True):
            close(update, alone.update(grad, alone.init(grad), grad)[0])


def steep(params, t):
    """Each gradient has full rank, so that its bases are unique."""
    return {key: (40 * w + t).sin() for key, w in params.items()}


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(4)
def test_a_stack_trains_like_its_matrices_apart(name, form):
    params = random_params({"moe.experts.w": (3, 4, 4), "heads": (2, 4, 4), "kernel": (2, 2, 2)})
    apart = {f"{k}{i}": w for k in ("moe.experts.w", "heads") for i, w in enumerate(params[k])}
    expected = trained("pure", RULES[name](), {**apart, "kernel": params["kernel"]}, 4, steep)
    tx = RULES[name](stacks=fo.fused_experts() | fo.glob("heads"))
    actual = trained(form, tx, params, 4, steep)
    close([*actual["moe.experts.w"], *actual["heads"]], [expected[key] for key in apart], 1e-6)
    close(actual["kernel"], expected["kernel"], 1e-6)
    close(trained(form, RULES[name](), params, 4, steep)["moe.experts.w"], actual["moe.experts.w"])


@pytest.mark.parametrize("name", RULES)
def test_a_leaf_that_could_be_either_is_named(name):
    params = {"ffn.w": torch.zeros(4, 16, 16), "conv.weight": torch.zeros(4, 16, 16)}
    params |= {"0.weight": torch.zeros(16, 16, 3), "experts.0.weight": torch.zeros(16, 16, 3)}
    with pytest.raises(ValueError, match=r"^'ffn\.w' could be a stack of matrices"):
        RULES[name]().init(params)
    for stacks in (False, fo.glob("ffn.w")):
        RULES[name](stacks=stacks).init(params)
    with pytest.raises(ValueError, match="stack of matrices"):
        RULES[name](stacks=True).init(torch.zeros(4, 4))


def test_the_gate_of_a_dense_layer_stays_a_hidden_matrix():
    params = {"wte.weight": torch.zeros(9, 4), "mlp.gate.weight": torch.zeros(16, 4)}
    params["moe.experts.0.gate.weight"] = torch.zeros(2, 4)
    assert (
        list(fo.muon_with_adamw(head=False).init(params)["momentum_buffer"]) == sorted(params)[:2]
    )


def _in_muon(model, **options):
    rows = fo.describe(fo.muon_with_adamw(**options), model).rows
    names = [row.name for row in rows if row.group == "muon"]
    optimizer = fo.Optimizer(model, fo.muon_with_adamw(**options))
    assert optimizer.param_groups[0]["param_names"] == names
    return names


def test_an_embedding_is_known_by_its_type_and_is_asked_for_without_the_model():
    layers = {"tok": nn.Embedding(9, 4), "bag": nn.EmbeddingBag(9, 4), "ffn": nn.Linear(4, 4)}
    model = nn.ModuleDict(layers | {"head": nn.Linear(4, 9)})
    assert _in_muon(model) == ["ffn.weight"]
    with pytest.raises(ValueError, match="embeddings=False if there is none"):
        fo.Optimizer(model.named_parameters(), fo.muon_with_adamw())


def test_a_head_with_an_unusual_name_is_asked_for_unless_it_is_tied():
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "ffn": nn.Linear(4, 4)})
    model["last"] = nn.Linear(4, 9)
    with pytest.raises(ValueError, match=r"head=fo\.glob.*'last\.weight'"):
        _in_muon(model)
    assert _in_muon(model, head=fo.glob("last.*")) == ["ffn.weight"]
    model["last"].weight = model["embed"].weight
    assert _in_muon(model) == ["ffn.weight"]


@pytest.mark.parametrize("name", RULES)
def test_a_convolution_is_known_by_its_type_and_any_other_doubt_is_refused(name):
    def stepped(given, **options):
        model = copy.deepcopy(given)
        optimizer = fo.Optimizer(model, RULES[name](**options))
        for t in range(2):
            for param in model.parameters():
                param.grad = (param.detach() * 9 + t).sin()
            optimizer.step()
        return list(model.parameters())

    kernels = {"moe": nn.Conv1d(4, 4, 3, bias=False), "wide": nn.Conv1d(8, 8, 9, bias=False)}
    model = nn.ModuleDict(kernels)
    close(stepped(model), stepped(model, stacks=False))
    with pytest.raises(ValueError, match=r"'moe\.weight'.* could be a stack"):
        fo.Optimizer(model.named_parameters(), RULES[name]())
    with pytest.raises(ValueError, match="'ffn' could be a stack"):
        stepped(nn.ParameterDict({"ffn": torch.zeros(4, 4, 4)}))
