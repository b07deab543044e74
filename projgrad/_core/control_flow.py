"""Control flow that works under `vmap` and inside `shard_map`.

Inside `shard_map`, JAX refuses a loop whose carry is replicated at first and then
varies, and branches of which only some vary. These functions are those of `lax`, with the casts.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax

from projgrad._core.sharding import cast_to_varying, get_varying_axes


@jax.custom_batching.custom_vmap
def max_over_vmap(values: Array) -> Array:
    """Return the maximum of integers or flags, at least 0, also over every enclosing `vmap`.

    With a batched condition, `vmap` runs every branch, and copies a loop's whole carry in each
    iteration. A condition on this value is not batched.
    """
    return values.max(initial=values.dtype.type(0))


@max_over_vmap.def_vmap
def _max_over_vmap_rule(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return max_over_vmap(values), False


def _infer_varying_axes(fn: Callable[[], Any]) -> tuple[Hashable, ...]:
    """Return the axes along which `fn()` varies. Outside `shard_map` it traces nothing."""
    return (
        get_varying_axes(jax.eval_shape(fn)) if jax.sharding.get_abstract_mesh().manual_axes else ()
    )


def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any) -> Any:
    axes = _infer_varying_axes(lambda: (init, cond_fn(init), body_fn(init)))
    return lax.while_loop(
        cond_fn, lambda state: cast_to_varying(body_fn(state), axes), cast_to_varying(init, axes)
    )


def fori_loop(first: Any, stop: Any, body_fn: Callable[[Any, Any], Any], init: Any) -> Any:
    axes = _infer_varying_axes(lambda: (init, stop, body_fn(first, init)))
    first = cast_to_varying(first, get_varying_axes(stop))
    return lax.fori_loop(
        first, stop, lambda i, s: cast_to_varying(body_fn(i, s), axes), cast_to_varying(init, axes)
    )


def scan(body_fn: Callable[[Any, Any], Any], init: Any, xs: Any, *, reverse: bool = False) -> Any:
    axes = _infer_varying_axes(lambda: (init, body_fn(init, jax.tree.map(lambda x: x[0], xs))))

    def cast_body_fn(state: Any, x: Any) -> tuple[Any, Any]:
        state, output = body_fn(state, x)
        return cast_to_varying(state, axes), output

    return lax.scan(cast_body_fn, cast_to_varying(init, axes), xs, reverse=reverse)


def switch(index: Array, branches: Sequence[Callable[[], Any]]) -> Any:
    axes = _infer_varying_axes(lambda: (index, [branch() for branch in branches]))
    return lax.switch(
        index, [lambda branch=branch: cast_to_varying(branch(), axes) for branch in branches]
    )


def cond(flag: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return switch(flag.astype("int32"), [if_false, if_true])
