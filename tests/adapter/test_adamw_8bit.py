"""`optim.AdamW8bit` and `optim.Adam8bit`, called as their namesakes are."""

import os
import pathlib
import pickle
import subprocess
import sys

import pytest
import torch

import functorch_optim as fo
from functorch_optim import optim

from ..integrations.test_frameworks import INSTALLED
from ..support import close, random_params, same, through_a_file, torch_trained, trained
from . import eight_bit_worker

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


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({}, torch.optim.Adam),
        ({"weight_decay": 0.3, "decoupled_weight_decay": False}, torch.optim.Adam),
        ({"weight_decay": 0.3, "decoupled_weight_decay": True}, torch.optim.AdamW),
    ],
)
def test_adam8bit_decays_as_it_is_told(options, theirs):
    decay = options.get("weight_decay", 0)
    actual = torch_trained(lambda named: optim.Adam8bit(named.values(), 0.01, **options), PARAMS)
    expected = torch_trained(lambda w: theirs(w.values(), 0.01, weight_decay=decay), PARAMS)
    close(actual["small"], expected["small"], 1e-5)
    error, moved = (x["large"] - expected["large"] for x in (actual, PARAMS))
    assert 0 < error.norm() < 0.1 * moved.norm()


def test_adam8bit_refuses_a_decay_whose_kind_it_was_not_told():
    w, other = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    for params, decay in (([w], 0.1), ([{"params": [w], "weight_decay": 0.1}], 0)):
        with pytest.raises(ValueError, match="decoupled_weight_decay=True for bitsandbytes"):
            optim.Adam8bit(params, weight_decay=decay)
    optimizer = optim.Adam8bit([{"params": [w], "weight_decay": 0.0}])
    with pytest.raises(ValueError, match="weight_decay"):
        optimizer.load_state_dict(torch.optim.Adam([w], weight_decay=0.1).state_dict())
    with pytest.raises(ValueError, match="weight_decay"):
        optimizer.add_param_group({"params": [other], "weight_decay": 0.1})


@pytest.mark.slow
@pytest.mark.xdist_group("frameworks")
def test_the_files_of_bitsandbytes_and_torchao_resume(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(INSTALLED)}
    command = [sys.executable, "-m", eight_bit_worker.__name__, tmp_path]
    subprocess.check_call(command, env=environment, cwd=pathlib.Path(__file__).parents[2])
    assert len(list(tmp_path.glob("*.pt"))) == 7
