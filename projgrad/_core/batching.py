"""Functions that choose their own layout or schedule for a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def vmap_as_one_batch(batched_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Convert a function of one leading batch axis to a function of one example.

    The axes of all enclosing `vmap`s are merged into that batch axis. `batched_fn` must close
    over no traced array.
    """
    call = jax.custom_batching.custom_vmap(batched_fn)

    @call.def_vmap
    def merge_axes(size: int, is_batched: list, *args: Any) -> tuple[Any, Any]:
        def flatten(x: Any, is_batched: bool) -> Any:
            return jax.lax.collapse(
                x if is_batched else jnp.broadcast_to(x, (size, *x.shape)), 0, 2
            )

        inner_size = jax.tree.leaves(args)[0].shape[int(jax.tree.leaves(is_batched)[0])]
        results = call(*jax.tree.map(flatten, list(args), is_batched))
        results = jax.tree.map(lambda y: y.reshape(size, inner_size, *y.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return lambda *args: jax.tree.map(lambda y: y[0], call(*jax.tree.map(lambda x: x[None], args)))
