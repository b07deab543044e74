"""Convolution kernels with a bound on the operator norm of the convolution."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from numbers import Real

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.dtypes import compute_binary_scale
from projgrad._core.rounding import DOWN
from projgrad._kernels.norm import compute_norm
from projgrad._kernels.solution import Solution
from projgrad._kernels.spectral import are_norms_below, clip_spectrum, compute_max_norm
from projgrad._kernels.splitting import Splitting, init_splitting_state, solve_splitting
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AxisFreeSet, SetState
from projgrad.sets._binding import Group
from projgrad.sets._fields import per_vector
from projgrad.sets._iterative import IterativeSet
from projgrad.sets._matrix_balls import compute_safe_radii

_STEP_TOLERANCE, _MAX_EXACT_SIZE = 0.5, 2048


class ConvSpectralBall(AxisFreeSet, IterativeSet):
    """The kernels `[*spatial, in, out]` whose circular convolution has norm at most `radius`.

    The singular values are those of each frequency's channel matrix. The projection is iterative,
    and far slower than `SpectralBall(columns=-1)`, which does not bound this norm. Its result is
    scaled into the ball, so it is inside whatever the tolerances.

    Args:
        radius: A non-negative number.
        input_shape: The spatial shape of the convolution's input. For zero padding, add the
            kernel size minus 1 to each axis: the bound then holds at any stride.
        max_iterations: By default 20,000.
        tolerance: The relative residual to reach. By default 4 eps, or up to 256 eps once rounding
            stalls the iteration.
        step_tolerance: An optimizer step also stops when the duality gap bounds the error by this
            fraction of the step's length. Later steps continue from its state, so the limit of
            training is the same. By default 0.5, or 0 if `prod(input_shape) * in * out` is at
            most 2,048.

    Raises:
        ValueError: If a concrete `radius` is negative, or the kernel is larger than the input.

    Examples:
        >>> kernel = ConvSpectralBall(1.0, (8, 8)).project(jnp.full((3, 3, 1, 1), 1 / 3))
        >>> print(jnp.allclose(kernel, 1 / 9, atol=1e-5))
        True

    References:
        Sedghi, Gupta and Long 2019.
    """

    requires_single_array = True

    radius: ArrayLike = per_vector(rounding=DOWN, non_negative=True)
    input_shape: Sequence[int]  # type: ignore[misc]  # mypy takes per_vector() for a default.
    _: KW_ONLY
    step_tolerance: float | None = None

    def __post_init__(self) -> None:
        fraction = self.step_tolerance
        if fraction is not None and not (isinstance(fraction, Real) and 0 <= fraction < 1):
            raise ValueError(
                f"ConvSpectralBall's step_tolerance must be a Python number, at least 0 and below "
                f"1, got {fraction!r}."
            )
        super().__post_init__()
        if isinstance(self.input_shape, int):
            self._set_field("input_shape", (self.input_shape,))

    def check_input(self, group: Group) -> None:
        shape = group.arrays[0].shape
        sizes = zip(shape, self.input_shape, strict=False)
        if len(shape) != len(self.input_shape) + 2 or any(kernel > size for kernel, size in sizes):
            raise ValueError(
                f"{self!r} needs a kernel [*spatial, in, out] that fits in the input, but "
                f"{group.name} has shape {shape}."
            )

    def _pad(self, kernel: Array) -> Array:
        sizes = zip((*self.input_shape, *kernel.shape[-2:]), kernel.shape, strict=True)
        return jnp.pad(kernel, [(0, padded_size - size) for padded_size, size in sizes])

    def _to_spectrum(self, kernel: Array) -> Array:
        """Return a tall channel matrix for each frequency."""
        spectrum = jnp.fft.rfftn(kernel, self.input_shape, range(kernel.ndim - 2))
        matrices = spectrum.reshape(-1, *kernel.shape[-2:])
        return matrices.mT if kernel.shape[-2] < kernel.shape[-1] else matrices

    def _clip_padded(self, padded: Array, radius: Array) -> Array:
        matrices = self._to_spectrum(padded)
        radii = jnp.full((len(matrices), 1), radius)
        matrices = clip_spectrum(matrices, radii, radii)
        matrices = matrices.mT if padded.shape[-2] < padded.shape[-1] else matrices
        spectrum = matrices.reshape(*self.input_shape[:-1], -1, *padded.shape[-2:])
        return jnp.fft.irfftn(spectrum, self.input_shape, range(padded.ndim - 2))

    def _compute_norm(self, x: Vectors) -> Array:
        return compute_max_norm(self._to_spectrum(lax.stop_gradient(x.leaves[0])))

    def _is_within_gap(self, radius: Array, distance: Array, *arrays: Array) -> Array:
        """Return whether `z`, once scaled into the ball, is within `distance` of the projection."""
        x, z, w, multiplier = (array * compute_binary_scale(distance) for array in arrays)
        cropped = multiplier[tuple(map(slice, z.shape))]
        # The duality gap of `(1 - t) * z` is a quadratic in `t`, and bounds half the squared error.
        error, budget = z - x + cropped, (distance * compute_binary_scale(distance)) ** 2 / 2
        margin = budget - (error**2).sum() / 2 - (multiplier * (w - self._pad(z))).sum()
        slope, curvature = ((x - z) * z).sum(), (z**2).sum()
        max_shrink = 2 * margin / (slope + jnp.sqrt(slope**2 + 2 * curvature * margin))
        limit = radius / (1 - jnp.minimum(max_shrink, 0.5))
        return (margin > 0) & are_norms_below(self._to_spectrum(arrays[1]), limit)

    def init_state(self, x: Vectors) -> SetState:
        return init_splitting_state(x.map(self._pad))

    def solve(self, x: Vectors, previous: Vectors | None, state: SetState) -> Solution:
        shape, fraction = x.leaves[0].shape, self.step_tolerance
        if fraction is None:
            fraction = _STEP_TOLERANCE * (state["duals_0"].size > _MAX_EXACT_SIZE)
        limit, target = compute_safe_radii(self.radius, x, math.prod(shape[:-2]) ** 0.5)
        is_inside = are_norms_below(*lax.stop_gradient((self._to_spectrum(x.leaves[0]), limit)))

        def solve(v: Vectors, penalty: Array) -> Vectors:
            weight, kernel = 1 / (1 + penalty), v.leaves[0][tuple(map(slice, shape))]
            return x * weight + x.replace_leaves([kernel]) * (penalty * weight)

        def accept(z: Vectors, w: Vectors, multiplier: Vectors, is_converged: Array) -> Array:
            if previous is None or not fraction:
                return is_converged
            step = jnp.maximum(*(compute_norm(x - y, 2).value for y in (previous, z)))
            arrays = (y.leaves[0] for y in (x, z, w, multiplier))
            arguments = lax.stop_gradient((target, fraction * step, *arrays))
            return is_converged | self._is_within_gap(*arguments)

        radius = jnp.where(is_inside, jnp.inf, target)
        problem = Splitting(
            x,
            lambda z: z.map(self._pad),
            solve,
            lambda v: v.map(self._clip_padded, radius),
            accept,
            base_penalty=(math.prod(self.input_shape) / math.prod(shape[:-2])) ** 0.5,
        )
        solution = solve_splitting(problem, previous, state, self.get_limits(), is_inside)
        norm = cond(
            max_over_vmap(~is_inside),
            lambda: self._compute_norm(solution.point),
            lambda: x.dtype.type(1),
        )
        z = solution.point * lax.stop_gradient(jnp.fmin(target / norm, 1))
        return solution._replace(point=x.where(is_inside, z))

    def compute_violation(self, x: Vectors) -> Array:
        return self._compute_norm(x) - self.radius
