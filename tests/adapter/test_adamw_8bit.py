"""`optim.AdamW8bit`, called as its namesakes are."""

import pickle

import pytest
import torch

import functorch_optim as fo
from functorch_optim import optim

from ..support import close, random_params, same, through_a_file, torch_trained, trained

PARAMS = random_params({"large": (64, 64), "small": (63, 65)}, torch.float32)
OPTIONS = {"betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.3}


def test_it_follows_torchs_adamw_with_int8_state_for_large_parameters_only():
    made = []

    def ours(named):
        made.append(optim.AdamW8bit(named.values(), 0.01, *OPTIONS.values()))
        return made[0]

    actual = torch_trained(ours, PARAMS, 10)
    expected = torch_trained(lambda x: torch.optim.AdamW(x.values(), 0.01, **OPTIONS), PARAMS, 10)
    close(actual["small"], expected["small"], 1e-5)
    error, moved = (x["large"] - expected["large"] for x in (actual, PARAMS))
    assert 0 < error.norm() < 0.05 * moved.norm()
    large, small = made[0].state.values()
    assert large["exp_avg_codes"].dtype == torch.int8 and small["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(
    "options",
    [
        {"optim_bits": 8, "percentile_clipping": 100, "block_wise": True, "is_paged": True},
        {"block_size": 128, "amsgrad": False, "compile": False},
    ],
    ids=["bitsandbytes", "torchao"],
)
def test_the_keywords_of_its_namesakes_are_taken(options):
    same(
        torch_trained(lambda named: optim.AdamW8bit(named.values(), **options), PARAMS),
        torch_trained(lambda named: optim.AdamW8bit(named.values()), PARAMS),
    )


def test_it_rounds_bf16_weights_at_random_if_asked():
    def build(named):
        return optim.AdamW8bit(named.items(), 1e-4, min_8bit_size=0, bf16_stochastic_round=True)

    params = {name: w.bfloat16() for name, w in PARAMS.items()}
    tx = fo.chain(fo.compress_state(fo.adamw(1e-4), torch.int8), fo.stochastic_rounding())
    same(torch_trained(build, params), trained("pure", tx, params))


def test_it_loads_torchs_checkpoint_and_can_be_pickled():
    w = torch.nn.Parameter(PARAMS["large"].clone())
    w.grad, theirs, ours = w.detach().sin(), torch.optim.AdamW([w], 0.5), optim.AdamW8bit([w])
    theirs.step()
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    twin = pickle.loads(pickle.dumps(ours))
    (entry,) = twin.state.values()
    assert (type(twin), twin.param_groups[0]["lr"], entry["step"]) == (optim.AdamW8bit, 0.5, 1)


def test_what_it_would_have_to_ignore_is_refused():
    with pytest.raises(ValueError, match="clip_by_global_norm"):
        optim.AdamW8bit(torch.nn.Linear(2, 2).parameters(), percentile_clipping=5)
