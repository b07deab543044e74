"""The polar factor of a batch of tall matrices."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.control_flow import cond, fori_loop, max_over_vmap, while_loop
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import compute_binary_scale, get_epsilon
from projgrad._kernels.linalg import adjoint, matmul
from projgrad._kernels.matrix_sign import bound_spectral_norm
from projgrad._kernels.platform import dispatch_by_platform
from projgrad._kernels.spectral import decompose

_MAX_SERIES_DISTANCE = 0.75
"""The series converges for distances below 1. Past this distance it costs more than an SVD."""

_SERIES = np.cumprod([1.0] + [(0.5 - k) / k for k in range(1, 132)]).reshape(-1, 2)
"""The Taylor coefficients of `(1 + e) ** -0.5`, in pairs: enough for float64 at that distance."""
_SERIES[0, 0] = 0  # The leading 1 is added last, which keeps the small terms exact.


def compute_gram_error(x: Array) -> Array:
    return matmul(adjoint(x), x) - jnp.eye(x.shape[-1], dtype=x.dtype)[None]


def _measure(x: Array) -> tuple[Array, Array, Array, Array]:
    """Return `X`, `E = X'X - I`, its square, and a bound on its norm: the distance to the set."""
    error = compute_gram_error(x)
    square = matmul(error, error)
    return x, error, square, jnp.sum(jnp.abs(square) ** 2, axis=(1, 2), keepdims=True) ** 0.25


def _compute_by_series(x: Array, error: Array, square: Array, distance: Array) -> Array:
    """Return `X (I + E)^(-1/2)`, with one matrix product for every two terms of the series."""
    identity = jnp.eye(x.shape[-1], dtype=x.dtype)[None]
    series = jnp.asarray(_SERIES, x.dtype)

    def sum_pair(k: Array) -> Array:
        return series[k, 0] * identity + series[k, 1] * error

    # The first omitted term has degree `2 * last + 3` and a coefficient below 1/3.
    max_distance = jnp.where(distance <= _MAX_SERIES_DISTANCE, distance, 0).max()
    degree = math.log(1.5 * get_epsilon(x.dtype)) / jnp.log(max_distance)
    last = jnp.maximum(jnp.ceil((degree - 3) / 2), 0).astype(jnp.int32)
    tail = sum_pair(last) + series[last + 1, 0] * square
    correction = fori_loop(
        jnp.int32(0), last, lambda k, tail: sum_pair(last - 1 - k) + matmul(square, tail), tail
    )
    return x + matmul(x, correction)


def _compute_by_svd(x: Array, is_near: Array) -> Array:
    u, _, vh = decompose(x, "singular")
    # The SVD's factors are only approximately orthonormal.
    return _compute_by_series(*_measure(jnp.where(is_near, x, matmul(u, vh))))


def _polar_jvp(q: Array, inputs: tuple, tangents: tuple) -> Array:
    # With X = Q H, the rotation W = Q' dQ solves H W + W H = Q' dX - dX' Q. Unlike the
    # derivative of an SVD, this is finite at repeated singular values, as on the set itself.
    values, v = jnp.linalg.eigh(matmul(adjoint(q), inputs[0]))
    dx, basis = matmul(tangents[0], v), matmul(q, v)
    core = matmul(adjoint(basis), dx)
    # A sum of 0 divides a zero on the diagonal, or else the factor is not continuous.
    sums = values[:, None, :] + values[:, :, None]
    inverse_sums = (1 / jnp.where(sums > 0, sums, jnp.inf)).astype(q.dtype)
    tangent = matmul(basis, (core - adjoint(core)) * inverse_sums)
    if q.shape[1] > q.shape[2]:
        tangent += (dx - matmul(basis, core)) * (2 * inverse_sums.diagonal(0, 1, 2))[:, None]
    return matmul(tangent, adjoint(v))


def _compute_on_cpu(x: Array) -> Array:
    _, error, square, distance = _measure(x)
    is_near = distance <= _MAX_SERIES_DISTANCE
    return cond(
        max_over_vmap(~is_near),
        lambda: _compute_by_svd(x, is_near),
        lambda: _compute_by_series(x, error, square, distance),
    )


def _iterate_until_near(x: Array, is_near: Array, max_distance: float) -> tuple:
    """Apply the quintic Newton-Schulz iteration, which raises every singular value toward 1."""
    eps, max_abs = get_epsilon(x.dtype), abs(x).max(axis=(1, 2), keepdims=True)
    scaled = x * compute_binary_scale(max_abs).astype(x.dtype)
    norm = jnp.sqrt(bound_spectral_norm(matmul(adjoint(scaled), scaled), 2))
    x = jnp.where(is_near, x, scaled / jnp.where(norm == 0, 1, norm).astype(x.dtype))
    # By this iteration, every singular value above eps has converged. Any completion of the rest is
    # a projection, and a small perturbation starts one.
    perturbed_iteration = math.ceil(math.log(1 / eps) / math.log(15 / 8))

    def body_fn(state: tuple) -> tuple:
        iteration, x, error, square, distance = state
        indices = jnp.arange(1, x[0].size + 1, dtype=jnp.uint32).reshape(1, *x.shape[1:])
        hashes = indices * np.uint32(0x9E3779B1)
        hashes = ((hashes ^ (hashes >> 15)) * hashes) >> 8
        noise = (hashes.astype(distance.dtype) * 2.0**-23 - 1) * (4 * eps / x.shape[1] ** 0.5)
        step = matmul(x, 0.375 * square - 0.5 * error)
        step += jnp.where(iteration == perturbed_iteration, noise, 0).astype(x.dtype)
        return iteration + 1, *_measure(jnp.where(distance <= max_distance, x, x + step))

    def cond_fn(state: tuple) -> Array:
        return max_over_vmap(state[-1] > max_distance) & (state[0] < 4 * perturbed_iteration)

    return while_loop(cond_fn, body_fn, (jnp.int32(0), *_measure(x)))[1:]


def _compute_by_products(x: Array) -> Array:
    """Return the polar factors with no decomposition, and with no loop near the set."""
    max_distance = (4 * get_epsilon(x.dtype)) ** (1 / 8)  # The series has degree 7.
    initial = _measure(x)
    is_near = initial[-1] <= max_distance
    x, error, square, distance = cond(
        max_over_vmap(~is_near),
        lambda: _iterate_until_near(x, is_near, max_distance),
        lambda: initial,
    )
    identity = jnp.eye(x.shape[-1], dtype=x.dtype)[None]
    pairs = (float(a) * identity + float(b) * error for a, b in _SERIES[3::-1])
    correction = functools.reduce(lambda tail, pair: pair + matmul(square, tail), pairs)
    return jnp.where(distance <= max_distance, x + matmul(x, correction), jnp.nan)


def compute_polar_factor(x: Array) -> Array:
    """Return `U V'` of the SVD of each matrix in `x`, of shape `[batch, rows, columns]`."""
    constant = lax.stop_gradient(x)
    q = dispatch_by_platform(constant, cpu=_compute_on_cpu, accelerator=_compute_by_products)
    return attach_jvp(_polar_jvp, q, x)
