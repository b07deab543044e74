"""Mapping a matrix's singular values or eigenvalues, with a derivative that is finite at ties.

A rule takes values `[batch, n]`, and returns the new values and which of them have slope 1. The
others have slope 0. The derivative is then that of Daleckii and Krein. That of the decomposition
itself is infinite at repeated values, which projections produce.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.dtypes import compute_binary_scale
from projgrad._kernels.linalg import adjoint, matmul

type Rule = Callable[..., tuple[Array, Array]]
type Kind = Literal["singular", "hermitian", "oriented"]
"""Singular values, eigenvalues of the Hermitian part, or singular values of which the last
carries the sign of the determinant."""

_MAX_GRAM_RATIO = 1.5
"""Squaring loses accuracy, so past this multiple of the radius `clip_spectrum` takes an SVD."""


def decompose(x: Array, kind: Kind) -> tuple[Array, Array, Array]:
    """Return `U`, the values and `V'` of tall matrices. `U` is NaN for one that is not finite."""
    max_abs = abs(x).max(axis=(1, 2), keepdims=True)
    scale, is_finite = compute_binary_scale(max_abs), jnp.isfinite(max_abs)
    x = jnp.where(is_finite, x * scale.astype(x.dtype), 0)
    if kind == "hermitian":
        values, u = jnp.linalg.eigh(x)
        vh = adjoint(u)
    else:
        u, values, vh = jnp.linalg.svd(x, full_matrices=False)
    if kind == "oriented":
        signs = jnp.ones_like(values).at[:, -1].set(jnp.linalg.slogdet(matmul(u, vh))[0])
        u, values = u * signs[:, None], values * signs
    return jnp.where(is_finite, u, jnp.nan), values / scale[:, 0], vh


def compute_singular_values(x: Array) -> Array:
    return decompose(x, "singular")[1] + 0 * abs(x).max(axis=(1, 2))[:, None]


def _compute_tangent(rule: Rule, kind: Kind, primals: tuple, tangents: tuple) -> Array:
    (x, *parameters), (dx, *dparameters) = primals, tangents
    u, values, vh = decompose(x, kind)
    dx = matmul(dx, adjoint(vh))
    core = matmul(adjoint(u), dx)
    dvalues = core.diagonal(axis1=1, axis2=2).real
    new, dnew, is_linear = jax.jvp(rule, (values, *parameters), (dvalues, *dparameters), True)

    def divide_pairs(sign: int, has_unit_slope: Array) -> Array:
        numerator, denominator = (v[:, :, None] + sign * v[:, None] for v in (new, values))
        ratio = numerator / jnp.where(denominator == 0, jnp.inf, denominator)
        is_one = has_unit_slope[:, :, None] & has_unit_slope[:, None]
        return jnp.where(is_one, 1, ratio).astype(x.dtype)

    symmetric = divide_pairs(-1, is_linear) * (core + adjoint(core)) / 2
    is_diagonal = jnp.eye(x.shape[2], dtype=bool)[None]
    symmetric = jnp.where(is_diagonal, dnew[:, None].astype(x.dtype), symmetric)
    if kind == "hermitian":
        return matmul(matmul(u, symmetric), vh)
    skew_ratio = divide_pairs(1, is_linear & (new == values))
    out_of_range = (dx - matmul(u, core)) * skew_ratio.diagonal(axis1=1, axis2=2)[:, None]
    in_range = matmul(u, symmetric + skew_ratio * (core - adjoint(core)) / 2)
    return matmul(in_range + out_of_range if x.shape[1] > x.shape[2] else in_range, vh)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def map_spectrum(rule: Rule, kind: Kind, x: Array, *parameters: Array) -> Array:
    """Apply `rule(values, *parameters)` to the spectrum of each tall matrix in `x`."""
    u, values, vh = decompose(x, kind)
    new, _ = rule(values, *parameters)
    return matmul(u * new[:, None].astype(u.dtype), vh)


@map_spectrum.defjvp
def _map_spectrum_jvp(rule: Rule, kind: Kind, primals: tuple, tangents: tuple) -> tuple:
    return map_spectrum(rule, kind, *primals), _compute_tangent(rule, kind, primals, tangents)


def _clip_values(values: Array, limit: Array, target: Array) -> tuple[Array, Array]:
    is_kept = (values <= target) | (values.max(1, keepdims=True) <= limit)
    return jnp.where(is_kept, values, target), is_kept


def _compute_gram(x: Array, scale: Array) -> Array:
    scaled = x * scale.astype(x.dtype)
    return matmul(adjoint(scaled), scaled)


def _is_gram_below(gram: Array, bound: Array) -> Array:
    shifted = jnp.eye(gram.shape[2], dtype=gram.dtype)[None] * bound.astype(gram.dtype) - gram
    return jnp.isfinite(jnp.linalg.cholesky(shifted, symmetrize_input=False)[:, -1:, -1:])


def are_norms_below(x: Array, limit: Array) -> Array:
    """Return whether every tall matrix has a spectral norm below `limit`, with no eigenvalue."""
    scale = compute_binary_scale(limit)
    return _is_gram_below(_compute_gram(x, scale), (limit * scale) ** 2).all() | (limit == jnp.inf)


def compute_max_norm(x: Array) -> Array:
    """Return the largest spectral norm of the tall matrices in `x`."""
    scale = compute_binary_scale(abs(x).max())
    return jnp.sqrt(jnp.linalg.eigvalsh(_compute_gram(x, scale)).max()) / scale


@jax.custom_jvp
def clip_spectrum(x: Array, limit: Array, target: Array) -> Array:
    """Clip to `target` the singular values of each tall matrix whose norm exceeds `limit`."""
    scale = compute_binary_scale(limit)[:, None]
    gram, limit_square = _compute_gram(x, scale), (limit[:, None] * scale) ** 2

    def clip_by_gram() -> Array:
        squares, v = jnp.linalg.eigh(gram, symmetrize_input=False)
        excess = 1 - target * scale[:, 0] * lax.rsqrt(jnp.maximum(squares, 0))
        excess = jnp.where(excess > 0, excess, 0)[:, None].astype(x.dtype)
        return x - matmul(x, matmul(v * excess, adjoint(v)))

    def clip_outside() -> Array:
        is_far = max_over_vmap(
            ~is_inside & ~_is_gram_below(gram, limit_square * _MAX_GRAM_RATIO**2)
        )
        clip_by_svd = functools.partial(map_spectrum, _clip_values, "singular", x, target, target)
        return jnp.where(is_inside, x, cond(is_far, clip_by_svd, clip_by_gram))

    is_inside = _is_gram_below(gram, limit_square) | (limit[:, None] == jnp.inf)
    return cond(max_over_vmap(~is_inside), clip_outside, lambda: x)


@clip_spectrum.defjvp
def _clip_spectrum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return clip_spectrum(*primals), _compute_tangent(_clip_values, "singular", primals, tangents)
