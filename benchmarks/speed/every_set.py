"""Every set in every call mode. "Step" is a step of `constrain` with Adam."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import optax

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.speed._call_modes import CALL_MODE_COLUMNS, Workload, time_call_modes
from projgrad import sets

IS_SLOW = True
COLUMNS = {"Set": "{set}", **CALL_MODE_COLUMNS}

type SetFactory = Callable[[int], sets.Set]


def _sample_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def _make_vector_case(
    make_set: SetFactory, relative_size: float
) -> tuple[sets.Set, tuple[int, ...]]:
    """Return the set and the shape of 64 vectors whose length scales with `relative_size`."""
    length = 4 * round(1024 * relative_size)
    return make_set(length), (64, length)


def _make_matrix_case(
    side: int, make_set: SetFactory, relative_size: float
) -> tuple[sets.Set, tuple[int, ...]]:
    side = round(side * relative_size**0.5)
    return make_set(side), (side, side)


def _make_convolution_case(
    make_set: SetFactory, relative_size: float
) -> tuple[sets.Set, tuple[int, ...]]:
    channel_count = max(round(6 * relative_size**0.5), 1)
    return make_set(channel_count), (3, 3, channel_count, channel_count + (relative_size % 1 > 0))


VECTOR_SETS: list[SetFactory] = [
    lambda n: sets.NonNegative(),
    lambda n: sets.Box(-1, 1),
    lambda n: sets.LinfBall(1.0, center=_sample_normal(n)),
    lambda n: sets.L2Ball(axis=1),
    lambda n: sets.L2Sphere(axis=1),
    lambda n: sets.L2Shell(0.5, 1.0, axis=1),
    lambda n: sets.Simplex(axis=1),
    lambda n: sets.L1Ball(axis=1),
    lambda n: sets.L1Sphere(axis=1),
    lambda n: sets.GroupL1Ball(group_axis=1),
    lambda n: sets.SecondOrderCone(axis=1),
    lambda n: sets.Hyperplane(_sample_normal(n), 1.0, axis=1),
    lambda n: sets.Halfspace(_sample_normal(n), 1.0, axis=1),
    lambda n: sets.Span(_sample_normal(8, n), axis=1),
    lambda n: sets.Affine(_sample_normal(8, n), np.ones(8), axis=1),
    lambda n: sets.CappedSimplex(0.125, axis=1),
    lambda n: sets.BoxSection(-1, 1, _sample_normal(n), 1.0, axis=1),
    lambda n: sets.Polyhedron(_sample_normal(16, n), np.ones(16), axis=1),
    lambda n: sets.Monotone(axis=1),
    lambda n: sets.Sparse(n // 10, axis=1),
    lambda n: sets.SparseSimplex(n // 10, axis=1),
    lambda n: sets.NMSparse(2, 4, axis=1),
]
MATRIX_SETS: list[SetFactory] = [
    lambda n: sets.Symmetric(),
    lambda n: sets.SkewSymmetric(),
    lambda n: sets.Stiefel(),
    lambda n: sets.Rotation(),
    lambda n: sets.SpectralBall(),
    lambda n: sets.NuclearBall(),
    lambda n: sets.LowRank(4),
    lambda n: sets.PSD(),
]
ITERATIVE_SETS: list[SetFactory] = [
    lambda n: sets.Birkhoff(),
    lambda n: sets.Transport(np.ones(n), np.linspace(0.5, 1.5, n)),
    lambda n: sets.Intersection(sets.L2Ball(n / 4), sets.L1Ball(2.0, axis=1)),
]
CASES = [
    *(functools.partial(_make_vector_case, make_set) for make_set in VECTOR_SETS),
    *(functools.partial(_make_matrix_case, 128, make_set) for make_set in MATRIX_SETS),
    *(functools.partial(_make_matrix_case, 32, make_set) for make_set in ITERATIVE_SETS),
    functools.partial(_make_convolution_case, lambda n: sets.ConvSpectralBall(1.0, (6, 6))),
]


def _make_workload(make_case: Callable, relative_size: float) -> Workload:
    constraint_set, shape = make_case(relative_size)
    return Workload(constraint_set.project, shape, pg.constrain(optax.adam(1e-3), constraint_set))


def generate_rows(config: Config) -> Iterator[Row]:
    for make_case in CASES:
        name = type(make_case(1)[0]).__name__
        if config.is_selected(name):
            make_workload = functools.partial(_make_workload, make_case)
            yield {"set": name} | time_call_modes(make_workload, is_projection=True)
