"""The functions of `fo.tree` that JAX has, against JAX's."""

import jax
import numpy as np
import pytest
import torch
from jax.flatten_util import ravel_pytree

import functorch_optim as fo

from ..support import same

TREE = {"b": [torch.tensor([[1.0, 2.0]]), None], "a": {"w": torch.tensor(3.0)}, "c": torch.ones(3)}
IN_JAX = jax.tree.map(np.asarray, TREE)


def in_torch(tree):
    return jax.tree.map(lambda x: torch.from_numpy(np.array(x)), tree)


def test_leaves():
    same(fo.tree.leaves(TREE), in_torch(jax.tree.leaves(IN_JAX)))


def test_map_with_path():
    def theirs(path, x, y):
        return f"{jax.tree_util.keystr(path, simple=True, separator='.')} {float((x + y).sum())}"

    def ours(path, x, y):
        return f"{'.'.join(map(str, path))} {float((x + y).sum())}"

    assert fo.tree.map_with_path(ours, TREE, TREE) == jax.tree.map_with_path(theirs, IN_JAX, IN_JAX)


def test_map_takes_masks_and_its_result_is_a_mask():
    params = {"a": torch.ones(2), "b": torch.ones(2, 2)}
    frozen = fo.tree.map(lambda is_on, w: is_on and w.ndim > 1, {"a": True, "b": True}, params)
    tx = fo.chain(fo.freeze(fo.tree.map(lambda x: not x, frozen)), fo.sgd(1.0))
    assert fo.tree.map(torch.sum, tx.update(params, tx.init(params))[0]) == {"a": 0, "b": -4}


def test_ravel():
    vector, unravel = fo.tree.ravel(TREE)
    expected, theirs = ravel_pytree(IN_JAX)
    same(vector, in_torch(expected))
    same(unravel(2 * vector), in_torch(theirs(2 * expected)))
    hessian = torch.func.hessian(lambda x: fo.tree.norm(unravel(x), squared=True))(vector)
    same(hessian, 2 * torch.eye(6))


def test_ravel_gives_mixed_dtypes_back():
    tree = [torch.ones(2).bfloat16(), torch.ones(1).double(), torch.tensor(3)]
    vector, unravel = fo.tree.ravel(tree)
    assert vector.dtype == torch.float64
    same(unravel(vector), tree)


def test_stack_pairs_by_name():
    other = fo.tree.scale(2, dict(reversed(TREE.items())))
    expected = jax.tree.map(lambda x: np.stack([x, 2 * x], -1), IN_JAX)
    same(fo.tree.stack([TREE, other], -1), in_torch(expected))
    with pytest.raises(ValueError, match="a list of trees"):
        fo.tree.stack(TREE)
