"""One Adam step on GPT-2 small's 48 matrices, with a constraint on each."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import optax
from optax import projections

from benchmarks.harness import reference_projections as reference
from benchmarks.harness.cases import Case, sample_normal
from benchmarks.harness.sections import Config
from benchmarks.speed._adam_step import LEARNING_RATE, apply_step, make_optimizers, map_over_leaves
from projgrad import sets

GPT2_BLOCK_SHAPES = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
SMALL_SHAPES = [(96, 128), (128, 96)]
SETS = {
    "Box": (sets.Box(-0.02, 0.02), lambda x: np.clip(x, -0.02, 0.02)),
    "L2Ball per unit": (sets.L2Ball(0.5, per=-1), lambda x: reference.project_l2_ball(x, 0.5, 0)),
    "L2Sphere per unit": (sets.L2Sphere(per=-1), lambda x: reference.project_l2_sphere(x, 0)),
    "Simplex per row": (sets.Simplex(axis=-1), lambda x: reference.project_simplex(x, axis=-1)),
    "L1Ball per unit": (sets.L1Ball(per=-1), lambda x: reference.project_l1_ball(x, axis=0)),
    "Sparse per unit": (sets.Sparse(32, per=-1), lambda x: reference.project_sparse(x, 32, 0)),
    "NMSparse 2:4": (
        sets.NMSparse(2, 4, axis=-1),
        lambda x: reference.project_sparse(x.reshape(-1, 4), 2, 1).reshape(x.shape),
    ),
    "Stiefel": (sets.Stiefel(), reference.project_stiefel),
    "SpectralBall": (sets.SpectralBall(), reference.project_spectral_ball),
}
"""Each set, which is active for entries of magnitude 0.02, and its reference projection."""


def compute_distance_to_set(project: Callable, matrix: jax.Array) -> float:
    """Return the largest change that the float64 projection `project` makes to `matrix`."""
    x = np.asarray(matrix, np.float64)
    return abs(project(x) - x).max()


def _make_arguments(tx: optax.GradientTransformation, shapes: Sequence[tuple[int, int]]) -> tuple:
    params = [0.02 * sample_normal(shape, seed) for seed, shape in enumerate(shapes)]
    # Each gradient is noise plus a drift away from the origin, which keeps the constraint active.
    gradients = [
        [0.02 * sample_normal(x.shape, offset + seed) - x for seed, x in enumerate(params)]
        for offset in (1000, 2000, 3000)
    ]
    return (params, tx.init(params)), gradients


def generate_step_cases(group: str, shapes: Sequence[tuple[int, int]]) -> Iterator[Case]:
    """Yield bare Adam, Optax's L2 projection, and both transformations for each set."""

    def make_case(
        name: str,
        tx: optax.GradientTransformation,
        reference_fn: Callable | None = None,
        project_fn: Callable = list,
    ) -> Case:
        def compute_error(carry: tuple) -> float:
            return compute_distance_to_set(reference_fn, carry[0][0])

        step_fn = functools.partial(apply_step, tx, project_fn=project_fn)
        make_arguments = functools.partial(_make_arguments, tx, shapes)
        return Case(
            group,
            name,
            step_fn,
            make_arguments,
            is_step=True,
            compute_error=compute_error if reference_fn else None,
        )

    adam = optax.adam(LEARNING_RATE)
    yield make_case("Adam", adam)
    project_units = jax.vmap(lambda x: projections.projection_l2_ball(x, 0.5), 1, 1)
    reference_fn = SETS["L2Ball per unit"][1]
    yield make_case("L2Ball per unit, Optax", adam, reference_fn, map_over_leaves(project_units))
    for name, (constraint_set, reference_fn) in SETS.items():
        optimizers = make_optimizers({"*": constraint_set})
        for variant in "project_onto", "constrain":
            yield make_case(f"{name}, {variant}", optimizers[variant], reference_fn)


def generate_cases(config: Config) -> Iterator[Case]:
    return generate_step_cases("GPT-2", SMALL_SHAPES if config.is_small else GPT2_BLOCK_SHAPES * 12)
