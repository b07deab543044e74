"""Projection onto a hyperplane or a halfspace, and an orthonormal basis for linear equations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import compute_binary_scale, get_epsilon
from projgrad._core.validation import get_array_library, is_concrete
from projgrad._kernels.linalg import matmul
from projgrad._kernels.vectors import Vectors


def _sums_jvp(sums: list[Array], inputs: tuple, tangents: tuple) -> list[Array]:
    return [tangent.sum() for tangent in tangents]


def project_hyperplane(x: Vectors, normal: Vectors, offset: Array, is_halfspace: bool) -> Vectors:
    """Project onto `sum(normal * z) == offset`, or onto `<= offset` if `is_halfspace`."""
    normal = x.map(lambda v, n: jnp.broadcast_to(n, v.shape), normal)

    def compute_products(scale: Array) -> list[Array]:
        terms = x * (normal * scale), (normal * scale) * (normal * scale), x * x
        return [scale, *attach_jvp(_sums_jvp, Vectors.sum_fused(*terms), *terms)]

    # The passes that are rarely needed are conditional, which leaves two.
    unscaled = compute_products(jnp.ones(x.reduced_shape, x.dtype))
    needs_scaling = ~((unscaled[2] > 1e-4) & (unscaled[2] < 1e12) & jnp.isfinite(unscaled[1]))
    scale, product, normal_square, x_square = cond(
        max_over_vmap(needs_scaling),
        lambda: compute_products(compute_binary_scale(abs(normal).max())),
        lambda: unscaled,
    )
    residual = product - offset * scale
    is_inside = residual <= 0 if is_halfspace else (residual == 0) & (normal_square == 0)
    normal_square = jnp.where(is_inside, 1, normal_square)
    step = jnp.where(is_inside, 0, residual / normal_square)

    def compute_correction() -> Array:
        residual = ((x - normal * scale * step) * (normal * scale)).sum() - offset * scale
        return jnp.where(is_inside, 0, residual / normal_square)

    # From far away, cancellation leaves an error that is large for the result: project again.
    cancels = ~is_inside & ~(4 * step * residual < x_square)
    correction = cond(max_over_vmap(cancels), compute_correction, lambda: jnp.zeros_like(step))
    return x.where(is_inside, x - normal * scale * step - normal * scale * correction)


def orthonormalize_equations(rows: Any, values: Any) -> tuple[Any, Any, Any]:
    """Return equivalent equations with orthonormal or zero rows, and whether they are solvable.

    Concrete equations are factored in float64. The rank is judged at float32's precision, or at
    float64's if JAX has it enabled and `rows` has that dtype.
    """
    xp, stop_gradient = get_array_library((rows, values))
    multiply: Any = np.matmul if is_concrete((rows, values)) else matmul
    is_float64 = jax.dtypes.canonicalize_dtype(rows.dtype) == np.float64
    eps = get_epsilon(np.float64 if is_float64 else np.float32)
    rows, values = xp.asarray(rows, float), xp.asarray(values, float)
    max_abs = stop_gradient(abs(rows).max(1, initial=0))
    max_abs = xp.where(max_abs > 0, max_abs, 1)
    rows, values = rows / max_abs[:, None], values / max_abs
    u, sigma, _ = xp.linalg.svd(stop_gradient(rows), full_matrices=False)
    is_kept = sigma > 8 * eps * sigma.max(initial=0)
    transform = xp.where(is_kept[:, None], u.T / xp.where(is_kept, sigma, 1)[:, None], 0)
    basis, offsets = multiply(transform, rows), multiply(transform, values)
    solution = multiply(offsets, basis)
    error = abs(multiply(rows, solution) - values).max(initial=0)
    return basis, offsets, error <= 64 * eps * sigma.max(initial=0) * xp.linalg.norm(solution)
