"""Ordinary input that once ended in a crash or in NaN."""

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim import optim
from functorch_optim._rule import numerics

from ..support import close


@pytest.mark.parametrize(("build", "tokens", "seed"), [(fo.shampoo, 8, 9), (fo.soap, 64, 3)])
def test_an_embedding_with_unused_rows_is_decomposed(build, tokens, seed):
    """Without a ridge, MKL's `eigh` fails at these seeds."""
    torch.manual_seed(seed)
    table, head = nn.Embedding(1024, 16), nn.Linear(16, 10)
    optimizer = fo.Optimizer(table, build())
    zipf = 1 / torch.arange(1.0, 1025)[torch.randperm(1024)]
    for _ in range(10):
        words = torch.multinomial(zipf, tokens, replacement=True)
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(table(words)), words % 10).backward()
        optimizer.step()
    assert table.weight.isfinite().all()


@pytest.mark.parametrize("build", [fo.shampoo, fo.soap])
def test_a_device_without_float64_decomposes_in_float64_on_the_cpu(build, monkeypatch):
    eigh, dtypes = torch.linalg.eigh, set()
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: dtypes.add(x.dtype) or eigh(x))
    monkeypatch.setattr(numerics, "scalar_dtype", lambda device: torch.float32)
    tx, grad = build(precondition_frequency=1), torch.randn(256, 2) * (torch.rand(256, 1) < 0.2)
    assert tx.update(grad, tx.init(grad), grad)[0].isfinite().all()
    assert dtypes == {torch.float64}


@pytest.mark.parametrize("huge", [1e25, -3e38])
def test_a_huge_gradient_moves_8_bit_weights_no_further_than_torchs(huge):
    def trained(kind):
        w = nn.Parameter(torch.ones(8192))
        optimizer = kind([w])
        for size in (1.0, huge, 1.0, 1.0):
            w.grad = torch.ones(8192)
            w.grad[0] = size
            optimizer.step()
        return w.detach()

    ours, expected = trained(optim.AdamW8bit), trained(torch.optim.AdamW)
    close(ours[0], expected[0], 1e-4)
    assert (ours - expected).abs().max() < 3e-3
