"""The pure update of a traceable chain, as one call in a graph of `torch.compile`.

Dynamo would otherwise read all the code that an update runs, and check hundreds of guards on it at
each step. The promise of `traceable` says that the chain's values are all there is to check.
"""

from typing import Any

from .._compat.torch_private import nonstrict_trace
from .._rule.transformation import GradientTransformation, State
from .._tracing.identity import Identity
from .._trees.structure import Tree, is_plain_tree
from . import pure


def update(
    tx: GradientTransformation, grads: Tree, state: State, params: Tree, extras: dict[str, Any]
) -> tuple[Tree, State]:
    identity = tx._identity
    if identity is None or extras or not is_plain_tree(grads if params is None else params):
        return pure.update(tx, grads, state, params, extras)
    if not _has_key(identity):
        return pure.update(tx, grads, state, params, extras)
    return _update_in_one_call(identity, grads, state, params)


@nonstrict_trace  # `assume_constant_result` would guard the object, and not its value.
def _has_key(identity: Identity) -> bool:
    return identity.key is not None


@nonstrict_trace
def _update_in_one_call(
    identity: Identity, grads: Tree, state: State, params: Tree
) -> tuple[Tree, State]:
    return pure.update(identity.tx, grads, state, params, {})
