"""The other sets against JAXopt, Optax, `lax.top_k` or an SVD. Errors are from float64."""

import functools
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import projections

from benchmarks.harness.sections import Config, Row
from benchmarks.harness.timing import (
    PEER_COLUMNS,
    compare_with_peer,
    format_shape,
    time_interleaved,
)
from benchmarks.speed._adam_step import project_spectral_ball_by_svd
from projgrad import sets

KEY_FIELDS = ("set", "input", "peer")
COLUMNS = {
    "Set": "{set}",
    "Input": "{input}",
    "Against": "{peer}",
    **PEER_COLUMNS,
    "Error": "{error:.0e} / {peer_error:.0e}",
}

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import jaxopt


def _project_by_top_k(k: int, x: Array) -> Array:
    indices = jax.lax.top_k(abs(x), k)[1]
    return jnp.zeros_like(x).at[indices].set(x[indices])


def _generate_cases() -> Iterator[tuple[sets.Set, str, Callable, np.ndarray, float | None]]:
    rng = np.random.default_rng(0)

    def sample_normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(np.float32)

    def bind_parameters(peer: Callable, *parameters: object) -> Callable:
        def project_vector(x: Array) -> Array:
            return peer(x, *jax.tree.map(jnp.asarray, parameters))

        return lambda x: project_vector(x) if x.ndim == 1 else jax.vmap(project_vector)(x)

    for k, target in (100_000, 10), (100, None):
        yield (
            sets.Sparse(k),
            f"`top_k`, k = {k:,}",
            functools.partial(_project_by_top_k, k),
            sample_normal(10**6),
            target,
        )
    for shape in (1024, 64), (256, 256):
        feasible = sample_normal(*shape) / np.sqrt(shape).sum() / 1.2
        yield sets.SpectralBall(), "SVD, inside", project_spectral_ball_by_svd, feasible, 8
        yield (
            sets.SpectralBall(),
            "SVD, a step outside",
            project_spectral_ball_by_svd,
            project_spectral_ball_by_svd(2 * feasible) + 1e-3 * sample_normal(*shape),
            2,
        )
    for shape in (20_000,), (512, 128):
        n, x = shape[-1], sample_normal(*shape)
        weights, zeros = np.float32(rng.uniform(0.5, 2, n)), np.zeros(n, np.float32)
        peer = bind_parameters(
            jaxopt.projection.projection_box_section, (zeros, zeros + 1, zeros + 1, n / 10)
        )
        yield sets.CappedSimplex(1.0, n / 10, axis=-1), "JAXopt", peer, x, 3
        peer = bind_parameters(
            jaxopt.projection.projection_box_section, (zeros - 1, zeros + 1, weights, n / 3)
        )
        yield sets.BoxSection(-1.0, 1.0, weights, n / 3, axis=-1), "JAXopt", peer, x, 3
        for scale in 1, 0.01:
            peer = bind_parameters(
                functools.partial(jaxopt.projection.projection_sparse_simplex, max_nz=n // 10)
            )
            yield sets.SparseSimplex(n // 10, axis=-1), f"JAXopt, scale {scale}", peer, x * scale, 3
    x, a = sample_normal(10**6), sample_normal(10**6)
    for constraint_set, peer in (
        (sets.LinfBall(), projections.projection_linf_ball),
        (sets.L1Sphere(), projections.projection_l1_sphere),
        (sets.Hyperplane(a, -1e4), bind_parameters(projections.projection_hyperplane, a, -1e4)),
        (sets.Halfspace(a, -1e4), bind_parameters(projections.projection_halfspace, a, -1e4)),
    ):
        yield constraint_set, "Optax", peer, x, 1


def generate_rows(config: Config) -> Iterator[Row]:
    for constraint_set, peer_name, peer, x, min_speedup in _generate_cases():
        name = type(constraint_set).__name__
        labels = {"set": name, "input": format_shape(x.shape), "peer": peer_name}
        if not config.is_selected(*labels.values()):
            continue
        arguments = (jnp.asarray(x, jnp.float32),)
        timings = time_interleaved((constraint_set.project, arguments), (peer, arguments))
        with jax.enable_x64():
            expected = np.asarray(constraint_set.project(np.float64(arguments[0])))
        error, peer_error = (abs(np.asarray(t.result) - expected).max() for t in timings)
        if not error <= 2e-5:
            raise AssertionError(f"{name}: the error must be at most 2e-5, got {error}.")
        errors = {"error": error, "peer_error": peer_error}
        yield labels | compare_with_peer(*timings, min_speedup) | errors
