"""Spectral functions from matrix products, which accelerators run faster than decompositions."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.control_flow import scan
from projgrad._core.dtypes import get_epsilon
from projgrad._kernels.linalg import adjoint, matmul

MAX_GRAM_EXCESS = 1.25
"""The largest eigenvalue that `compute_inverse_root_correction` accepts."""

_MAX_SCALE = 1.65
"""A larger factor maps the largest eigenvalue close to 0, which amplifies rounding errors."""


def bound_spectral_norm(symmetric: Array, squaring_count: int) -> Array:
    """Return an upper bound on each Hermitian matrix's norm, of shape `[batch, 1, 1]`.

    It is too high by at most the factor `n ** (0.5 ** (squaring_count + 1))`.
    """

    def normalize(power: Array) -> tuple[Array, Array]:
        norm = jnp.linalg.norm(power, axis=(1, 2), keepdims=True)
        return power / jnp.where(norm > 0, norm, 1).astype(power.dtype), norm

    def body_fn(power: Array, exponent: Array) -> tuple[Array, Array]:
        power, norm = normalize(matmul(power, power))
        return power, exponent * jnp.log(norm)

    power, norm = normalize(symmetric)
    exponents = jnp.asarray(0.5 ** np.arange(1, squaring_count + 1), norm.dtype)
    return norm * jnp.exp(scan(body_fn, power, exponents)[1].sum(0))


@functools.cache
def _get_sign_scales(eps: float) -> np.ndarray:
    """Return the Newton-Schulz factors that take `[8 eps, 1]` to 1 (Chen and Chow 2014)."""
    scales, lower = [], 8 * eps
    while lower < 1 - eps:
        scales.append(min(math.sqrt(3 / (1 + lower + lower**2)), _MAX_SCALE))
        lower = 1.5 * scales[-1] * lower - 0.5 * (scales[-1] * lower) ** 3
    return np.array(scales)


def compute_positive_part(symmetric: Array, norm_bound: Array) -> Array:
    """Return `(A + A sign(A)) / 2`, which sets the negative eigenvalues of `A` to 0.

    An eigenvalue that is too small to resolve costs only its own size, so the number of iterations
    is fixed.
    """

    def body_fn(x: Array, scale: Array) -> tuple[Array, None]:
        return 1.5 * scale * x - 0.5 * scale**3 * matmul(x, matmul(adjoint(x), x)), None

    scales = jnp.asarray(_get_sign_scales(get_epsilon(symmetric.dtype)), symmetric.dtype)
    divisor = jnp.where(norm_bound > 0, 1.01 * norm_bound, 1).astype(symmetric.dtype)
    product = matmul(adjoint(scan(body_fn, symmetric / divisor, scales)[0]), symmetric)
    return symmetric / 2 + (product + adjoint(product)) / 4


@functools.cache
def _get_root_coefficients(eps: float) -> np.ndarray:
    """Return the Chebyshev coefficients of `((1 + p) ** -0.5 - 1) / p`, highest degree first."""
    degree = math.ceil(math.log(eps) / math.log(1 / 5))  # They fall by a factor of 5 each.
    series = np.polynomial.Chebyshev.interpolate(
        lambda p: -1 / (1 + p + np.sqrt(1 + p)), degree, (0, MAX_GRAM_EXCESS)
    )
    return series.coef[::-1]


def compute_inverse_root_correction(excess: Array) -> Array:
    """Return `(I + P)^(-1/2) - I`, for eigenvalues of `P` from 0 to `MAX_GRAM_EXCESS`."""
    identity = jnp.eye(excess.shape[-1], dtype=excess.dtype)[None]
    argument = excess * (2 / MAX_GRAM_EXCESS) - identity

    def body_fn(terms: tuple[Array, Array], coefficient: Array) -> tuple[tuple, None]:
        return (coefficient * identity + 2 * matmul(argument, terms[0]) - terms[1], terms[0]), None

    coefficients = jnp.asarray(_get_root_coefficients(get_epsilon(excess.dtype)), excess.dtype)
    zeros = jnp.zeros_like(excess)  # Clenshaw's recurrence.
    (first, second), _ = scan(
        body_fn, (coefficients[0] * identity + zeros, zeros), coefficients[1:]
    )
    return matmul(excess, first - matmul(argument, second))
