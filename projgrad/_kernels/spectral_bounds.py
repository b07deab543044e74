"""Bounds on singular values and eigenvalues: by decomposition on a CPU, by products elsewhere."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import compute_binary_scale
from projgrad._core.rounding import clip
from projgrad._kernels import matrix_sign
from projgrad._kernels.linalg import adjoint, matmul
from projgrad._kernels.matrix_sign import bound_spectral_norm, compute_positive_part
from projgrad._kernels.platform import dispatch_by_platform
from projgrad._kernels.spectral import clip_spectrum, compute_singular_values, map_spectrum

_MAX_CANCELLATION = 4
"""Products have an error relative to the input, so a result this much smaller is decomposed."""


def _truncate_values(values: Array, target: Array) -> tuple[Array, Array]:
    return jnp.minimum(values, target), values <= target


def _clip_spectrum_by_products(x: Array, limit: Array, target: Array) -> Array:
    """Return `X (I + P)^(-1/2)`, with `P` the positive part of `X'X / target^2 - I`."""
    scale = compute_binary_scale(target)[:, None]
    scaled = x * scale.astype(x.dtype)
    gram = matmul(adjoint(scaled), scaled) / ((target[:, None] * scale) ** 2).astype(x.dtype)
    bound, limit_square = bound_spectral_norm(gram, 4), (limit / target)[:, None] ** 2
    is_inside = (bound <= limit_square) | (limit[:, None] == jnp.inf)

    def clip_outside() -> Array:
        shifted = gram - jnp.eye(x.shape[2], dtype=x.dtype)[None]
        excess = compute_positive_part(shifted, jnp.maximum(bound - 1, 1))
        z = x + matmul(x, matrix_sign.compute_inverse_root_correction(excess))
        is_far = ~is_inside & ~(bound <= 1 + matrix_sign.MAX_GRAM_EXCESS)

        def clip_by_svd() -> Array:
            return jnp.where(is_far, map_spectrum(_truncate_values, "singular", x, target), z)

        is_near_inside = ~is_far & (1 + bound_spectral_norm(excess, 1) <= limit_square)
        z = cond(max_over_vmap(is_far), clip_by_svd, lambda: z)
        return jnp.where(is_inside | is_near_inside, x, z)

    return cond(max_over_vmap(~is_inside), clip_outside, lambda: x)


def project_spectral_ball(x: Array, limit: Array, target: Array) -> Array:
    """Clip to `target` the singular values of each tall matrix whose norm exceeds `limit`."""
    inputs = lax.stop_gradient((x, limit, target))
    z = dispatch_by_platform(*inputs, cpu=clip_spectrum, accelerator=_clip_spectrum_by_products)
    return attach_jvp(_spectral_ball_jvp, z, x, limit, target)


def _spectral_ball_jvp(z: Array, inputs: tuple, tangents: tuple) -> Array:
    return jax.jvp(clip_spectrum, inputs, tangents)[1]


def _compute_norm_by_squaring(x: Array) -> Array:
    scale = compute_binary_scale(abs(x).max(axis=(1, 2), keepdims=True))
    scaled = x * scale.astype(x.dtype)
    bound = bound_spectral_norm(matmul(adjoint(scaled), scaled), jnp.finfo(x.dtype).nmant)
    return (jnp.sqrt(bound) / scale)[:, 0, 0]


def compute_spectral_norm(x: Array) -> Array:
    """Return the largest singular value of each tall matrix."""
    return dispatch_by_platform(
        x, cpu=lambda x: compute_singular_values(x).max(1), accelerator=_compute_norm_by_squaring
    )


def _clip_values(values: Array, low: Array, high: Array) -> tuple[Array, Array]:
    return clip(values, low, high), (low <= values) & (values <= high)


def _clip_eigenvalues_by_decomposition(x: Array, low: Array, high: Array) -> Array:
    return map_spectrum(_clip_values, "hermitian", x, low, high)


def _clip_eigenvalues_by_products(x: Array, low: Array, high: Array) -> Array:
    """Return `A + positive_part(low - A) - positive_part(A - high)` for the Hermitian part `A`."""
    scale = compute_binary_scale(abs(x).max(axis=(1, 2), keepdims=True))
    a = (x / 2 + adjoint(x) / 2) * scale.astype(x.dtype)
    bound, identity = bound_spectral_norm(a, 2), jnp.eye(x.shape[2], dtype=x.dtype)[None]

    def compute_excess(sign: int, limit: Array) -> Array:
        limit = jnp.minimum(sign * limit[:, None] * scale, bound)
        shifted = sign * a - limit.astype(x.dtype) * identity
        return cond(
            max_over_vmap(limit < bound),
            lambda: jnp.where(limit < bound, compute_positive_part(shifted, bound + abs(limit)), 0),
            lambda: jnp.zeros_like(a),
        )

    z = a + compute_excess(-1, low) - compute_excess(1, high)
    is_accurate = (bound <= _MAX_CANCELLATION * bound_spectral_norm(z, 2)) & jnp.isfinite(z).all(
        (1, 2), keepdims=True
    )
    is_accurate &= (low <= high)[:, None]
    z /= scale.astype(x.dtype)
    return cond(
        max_over_vmap(~is_accurate),
        lambda: jnp.where(is_accurate, z, _clip_eigenvalues_by_decomposition(x, low, high)),
        lambda: z,
    )


def _eigenvalue_bounds_jvp(z: Array, inputs: tuple, tangents: tuple) -> Array:
    return jax.jvp(_clip_eigenvalues_by_decomposition, inputs, tangents)[1]


def project_eigenvalue_bounds(x: Array, low: Array, high: Array) -> Array:
    """Return the Hermitian part of each matrix, with its eigenvalues clipped to `[low, high]`."""
    z = dispatch_by_platform(
        *lax.stop_gradient((x, low, high)),
        cpu=_clip_eigenvalues_by_decomposition,
        accelerator=_clip_eigenvalues_by_products,
    )
    z = attach_jvp(_eigenvalue_bounds_jvp, z, x, low, high)
    return z / 2 + adjoint(z) / 2
