"""`Optimizer.reindex`, against torch's state edited by hand and against runs that never moved."""

import copy

import pytest
import torch
import transformers
from torch import nn

import functorch_optim as fo
from functorch_optim import optim

from ..support import close, random_params, same, through_a_file, wavy

ROWS = [4, 0, 0, -1, 2, -1, 5]  # It prunes, splits, reorders and grows.
KEPT = [place for place, row in enumerate(ROWS) if row >= 0]


def table(width=3, dtype=torch.float64):
    return nn.Parameter(random_params({"w": (6, width)}, dtype)["w"])


def moved(old, rows=ROWS):
    return nn.Parameter(torch.stack([old[i] if i >= 0 else old[0] * 0 + 2 for i in rows]).detach())


def step(optimizer, times=3):
    for _ in range(times):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = wavy({"w": param.detach()}, 0)["w"]
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "options", "fresh"),
    [
        ("AdamW", {"amsgrad": True}, {}),
        ("SGD", {"momentum": 0.9}, {}),
        ("Adagrad", {"initial_accumulator_value": 0.3}, {"sum": 0.3}),
        ("Rprop", {}, {"step_size": 0.1}),
    ],
)
@pytest.mark.usefixtures("unpacked")
def test_it_equals_torch_with_its_state_edited_by_hand(name, options, fresh):
    old = table()
    ours = getattr(optim, name)([old, table(2)], 0.1, **options)
    twin = table()
    theirs = getattr(torch.optim, name)([twin, table(2)], 0.1, **options)
    step(ours)
    step(theirs)

    ours.reindex(old, moved(old), ROWS)
    new_twin = theirs.param_groups[0]["params"][0] = moved(twin)
    entry = theirs.state[new_twin] = theirs.state.pop(twin)
    for key in entry.keys() - {"step"}:
        entry[key] = entry[key][ROWS]
        entry[key][torch.tensor(ROWS) < 0] = fresh.get(key, 0.0)
    step(ours)
    step(theirs)
    close(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])
    assert old not in ours.state


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "tx",
    [
        fo.chain(fo.adamw(fo.linear_schedule(0.1, 0.01, 9)), fo.average_weights(0.5)),
        fo.schedule_free_adamw(0.1),
        fo.multi_steps(fo.lookahead(fo.nadam(0.1), 2), 2),
    ],
    ids=["an average", "schedule-free", "accumulation"],
)
def test_the_kept_rows_go_on_as_in_a_run_that_never_moved(tx, dtype):
    def run(optimizer, param, times):
        for _ in range(times):
            param.grad = param.detach().sin()
            optimizer.step()

    old, unmoved = table(dtype=dtype), table(dtype=dtype)
    optimizer, reference = fo.Optimizer([old], tx), fo.Optimizer([unmoved], tx)
    run(optimizer, old, 3)
    new = moved(old)
    optimizer.reindex(old, new, torch.tensor(ROWS))
    resumed = fo.Optimizer([new], tx)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    run(resumed, new, 4)
    run(reference, unmoved, 7)
    for each in (resumed, reference):
        each.eval()
    close(new[KEPT], unmoved[[ROWS[place] for place in KEPT]])


def test_the_average_of_a_fresh_row_begins_at_its_weights():
    old = table()
    optimizer = fo.Optimizer([old], fo.chain(fo.sgd(0.1), fo.average_weights()))
    step(optimizer)
    optimizer.reindex(old, new := moved(old), ROWS)
    optimizer.eval()
    assert (new[3] == 2).all()


def moments(optimizer):
    """The values of int8 state, as a chain without compression loads them."""
    params = [nn.Parameter(p.detach().clone()) for p in optimizer.param_groups[0]["params"]]
    exact = fo.Optimizer(params, fo.adamw())
    exact.load_state_dict(optimizer.state_dict())
    return torch.stack([exact.state[params[0]][key] for key in ("exp_avg", "exp_avg_sq")], 1)


@pytest.mark.parametrize(
    ("width", "least", "error"),
    [(128, 0, 0), (50, 0, 1 / 16), (64, 6 * 64 + 1, 1 / 16)],
    ids=["blocks within rows", "blocks across rows", "grown into int8"],
)
def test_int8_state_moves_exactly_or_is_rounded_once(width, least, error):
    old = table(width, torch.float32)
    optimizer = optim.AdamW8bit([old], 0.1, min_8bit_size=least)
    step(optimizer)
    expected = moments(optimizer)[ROWS] * (torch.tensor(ROWS) >= 0).view(-1, 1, 1)
    optimizer.reindex(old, new := moved(old), ROWS)
    assert optimizer.state[new]["exp_avg_codes"].shape == new.shape
    torch.testing.assert_close(moments(optimizer), expected, rtol=error, atol=error * 1e-4)
    step(optimizer)
    assert optimizer.state[new]["step"] == 6


def test_a_vocabulary_grows_in_place_under_transformers():
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, n_positions=4)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = fo.Optimizer(model, fo.monitor(fo.adamw(mask=~fo.glob("*wte*"))))

    def train(tokens):
        model(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    train([1, 2, 8])
    old = model.get_input_embeddings().weight
    before = optimizer.state[old]["exp_avg"].clone()
    new = model.resize_token_embeddings(11, mean_resizing=False).weight
    optimizer.reindex(old, new, [*range(9), -1, -1])
    same(optimizer.state[new]["exp_avg"], torch.cat([before, torch.zeros(2, 8)]))
    train([1, 10, 9])
    assert optimizer.state[new]["step"] == 2 and optimizer.state[new]["exp_avg"][10].any()


def test_a_resize_without_it_is_told_of_it():
    param = table()
    optimizer = optim.AdamW([param])
    step(optimizer)
    param.data = moved(param).data
    with pytest.raises(ValueError, match=r"optimizer\.reindex"):
        step(optimizer)


def test_steps_in_the_backward_pass_follow_the_new_parameter():
    old = table()
    optimizer = fo.Optimizer([old], fo.sgd(1.0, momentum=0.5), step_in_backward=True)
    old.sum().backward()
    optimizer.step()
    optimizer.reindex(old, new := moved(old), ROWS)
    expected = new.detach() - 1 - 0.5 * (torch.tensor(ROWS) >= 0)[:, None]
    new.sum().backward()
    close(new.detach(), expected)


@pytest.mark.parametrize(
    ("tx", "width", "rows", "cause"),
    [
        (fo.adafactor(), 3, ROWS, "'row_var' of scale_by_adafactor does not have the shape"),
        (fo.soap(), 6, [5, 4, 3, 2, 1, 0], "of scale_by_soap does not have the shape"),
        (fo.normuon(0.1), 3, ROWS, "does not have the shape"),
        (fo.adam(), 3, [0, 6], "from 0 to 5, or -1"),
        (fo.adam(), 3, [0, -2], "from 0 to 5, or -1"),
        (fo.adam(), 3, [True, False], "one integer for each of the 2 rows"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(tx, width, rows, cause):
    old = table(width)
    optimizer = fo.Optimizer([old], tx)
    step(optimizer)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match=cause):
        optimizer.reindex(old, moved(old, [0] * len(rows)), rows)
    assert optimizer.param_groups[0]["params"][0] is old
    same(optimizer.state_dict()["state"], before)


def test_other_misuses_are_named():
    old, other = table(), table()
    optimizer = fo.Optimizer([old, other], fo.chain(fo.sgd(0.1), fo.average_weights()))
    step(optimizer)
    for first, second, cause in [
        (table(), table(), "not among"),
        (old, other, "already one of"),
        (old, table(4), "only in their number"),
        (old, table() * 2, "leaf tensor"),
        (old, moved(old), "each of the 7 rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            optimizer.reindex(first, second, range(6))
    optimizer.eval()
    with pytest.raises(ValueError, match="train"):
        optimizer.reindex(old, table(), range(6))


def test_all_rows_may_go_and_a_parameter_without_state_is_only_swapped():
    old = table()
    optimizer = fo.Optimizer([old], fo.adam())
    optimizer.reindex(old, new := moved(old), ROWS)
    step(optimizer)
    optimizer.reindex(new, empty := nn.Parameter(new.detach()[:0].clone()), [])
    step(optimizer)
    assert optimizer.state[empty]["step"] == 6
