"""The index of the first maximum of a vector."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.sharding import cast_to_varying, get_varying_axes
from projgrad._kernels.platform import dispatch_by_platform


def _find_by_plain_reductions(x: Array) -> Array:
    x = lax.optimization_barrier(x)  # If recomputed, `x` could round differently from its maximum.
    indices = jnp.arange(x.size, dtype=jnp.float32 if x.size <= 2**24 else jnp.int32)
    return jnp.where(x == x.max(), indices, x.size - 1).min().astype(jnp.int32)


def _find_by_variadic_reduction(vectors: Sequence[Array]) -> list[Array]:
    def select_maximum(a: tuple, b: tuple) -> tuple:
        is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(is_first, a[0], b[0]), lax.select(is_first, a[1], b[1])

    pairs = [(x, jnp.arange(x.size, dtype=jnp.int32)) for x in vectors]
    identities = [(np.array(-np.inf, x.dtype), np.int32(x.size - 1)) for x in vectors]
    pairs = cast_to_varying(pairs, get_varying_axes(vectors))
    results = lax.reduce(
        pairs, identities, lambda a, b: list(map(select_maximum, a, b, strict=True)), (0,)
    )
    return [index for _, index in results]


@jax.jit(inline=True)
def find_argmaxes(vectors: Sequence[Array]) -> list[Array]:
    """Return `jnp.argmax` of each float vector of one length, or any index if it has a NaN.

    A CPU vectorizes two plain float reductions. An accelerator fuses the computation of all the
    `vectors` into one reduction.
    """
    return dispatch_by_platform(
        vectors,
        cpu=lambda vectors: list(map(_find_by_plain_reductions, vectors)),
        accelerator=_find_by_variadic_reduction,
    )


def find_argmax(x: Array) -> Array:
    return find_argmaxes([lax.stop_gradient(x)])[0]
