"""Single projections against Optax's, an SVD or a copy."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import projections

from benchmarks.harness import reference_projections as reference
from benchmarks.harness.cases import Case, sample_normal
from benchmarks.harness.sections import Config
from benchmarks.harness.timing import format_shape
from benchmarks.speed._adam_step import project_spectral_ball_by_svd, project_stiefel_by_svd
from projgrad import sets

CHECKED_ROW_COUNT = 16
VECTOR_SETS = {
    sets.Simplex: (projections.projection_simplex, reference.project_simplex),
    sets.L1Ball: (projections.projection_l1_ball, reference.project_l1_ball),
    sets.L2Ball: (projections.projection_l2_ball, reference.project_l2_ball),
}
MATRIX_SETS = {
    sets.Stiefel: (project_stiefel_by_svd, reference.project_stiefel),
    sets.SpectralBall: (project_spectral_ball_by_svd, reference.project_spectral_ball),
}


def _sample_matrix(shape: tuple[int, ...]) -> tuple[Array]:
    return (sample_normal(shape),)


def _sample_near_orthogonal(shape: tuple[int, ...]) -> tuple[Array]:
    """Return an orthogonal matrix after one Adam-sized step."""
    return (jnp.linalg.qr(sample_normal(shape))[0] + 1e-4 * sample_normal(shape, seed=1),)


def _compute_error(reference_fn: Callable, row_count: int | None, result: Array, x: Array) -> float:
    expected = reference_fn(np.asarray(x[:row_count], np.float64))
    return abs(np.asarray(result[:row_count]) - expected).max()


def _sinkhorn_normalize(x: Array) -> Array:
    """Return the KL projection onto the Birkhoff polytope, after 20 Sinkhorn iterations."""
    x = jnp.exp(x)
    for axis in (-1, -2) * 20:
        x /= x.sum(axis, keepdims=True)
    return x


def generate_cases(config: Config) -> Iterator[Case]:
    def generate_group(
        label: str,
        shape: tuple[int, ...],
        methods: dict[str, Callable],
        compute_error: Callable | None = None,
        sample_input: Callable = _sample_matrix,
    ) -> Iterator[Case]:
        group = label.format(format_shape(shape))
        shape = tuple(min(size, 24) for size in shape) if config.is_small else shape
        for name, function in methods.items():
            make_arguments = functools.partial(sample_input, shape)
            yield Case(group, name, function, make_arguments, compute_error=compute_error)

    for set_class, (peer, reference_fn) in VECTOR_SETS.items():
        methods = {"Optax": jax.vmap(peer), "projgrad": set_class(axis=-1).project}
        reference_fn = functools.partial(reference_fn, axis=-1)
        compute_error = functools.partial(_compute_error, reference_fn, CHECKED_ROW_COUNT)
        for shape in (1024, 1024), (8192, 2048), (512, 50_257), (1, 10**6):
            yield from generate_group(f"{set_class.__name__}, {{}}", shape, methods, compute_error)
    for set_class, (peer, reference_fn) in MATRIX_SETS.items():
        methods = {"SVD": peer, "projgrad": set_class().project}
        compute_error = functools.partial(_compute_error, reference_fn, None)
        for distance, sample_input in ("near", _sample_near_orthogonal), ("far", _sample_matrix):
            label = f"{set_class.__name__}, {{}}, {distance}"
            yield from generate_group(label, (1024, 1024), methods, compute_error, sample_input)
    methods = {"copy": jnp.negative, "projgrad": sets.Monotone(axis=-1).project}
    yield from generate_group("Monotone, {}", (1024, 4096), methods)
    methods = {"Sinkhorn": _sinkhorn_normalize, "projgrad": jax.vmap(sets.Birkhoff().project)}
    yield from generate_group("Birkhoff, {}", (8192, 4, 4), methods)
