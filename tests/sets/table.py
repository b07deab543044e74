"""One instance of every set, with a definition that is independent of the library."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable

import cvxpy as cp
import numpy as np
from scipy.linalg import null_space

from projgrad import sets
from tests.reference import (
    CORE_SET_FACTORIES,
    compute_norm,
    project_l2_sphere,
    project_simplex,
    to_float64,
)


@dataclasses.dataclass(frozen=True)
class Case:
    make_set: Callable | None
    constraints: Callable | None = None
    """For a convex set, maps a CVXPY variable to a list of constraints."""
    projection: Callable | None = None
    """For a nonconvex set, the float64 projection, in closed form or by brute force."""
    residual: Callable | None = None
    """For a nonconvex set, float64 constraint residuals. Defaults to the projection's change."""
    shape: tuple = (7, 4)

    @functools.cached_property
    def set(self):
        return self.make_set()

    @functools.cached_property
    def _cvxpy_model(self):
        variable = cp.Variable(self.shape)
        return variable, self.constraints(variable)

    def sample_input(self, seed=0):
        return np.random.default_rng(seed).normal(size=self.shape).astype(np.float32)

    def minimize(self, objective):
        variable, constraints = self._cvxpy_model
        problem = cp.Problem(cp.Minimize(objective(variable)), constraints)
        # A convolution has repeated singular values, which reduces the solver's accuracy.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            problem.solve(cp.CLARABEL, canon_backend="SCIPY")
        return variable.value

    def compute_projection(self, x):
        if self.projection:
            return self.projection(to_float64(x))
        scale = max(abs(x).max(), 1)
        return self.minimize(
            lambda z: cp.sum_squares(z) / scale - 2 * cp.sum(cp.multiply(to_float64(x) / scale, z))
        )

    def compute_residual(self, x):
        """Return the largest constraint residual of a finite `x`, in float64."""
        x = to_float64(x)
        assert np.isfinite(x).all()
        if self.projection:
            return abs(self.residual(x) if self.residual else x - self.projection(x)).max()
        variable, constraints = self._cvxpy_model
        variable.value = x
        return np.max([np.max(np.abs(constraint.residual)) for constraint in constraints])


def _make_row_projection(get_candidates):
    """Return a projection that replaces each row with the nearest of its candidates."""
    return lambda x: np.array(
        [min(get_candidates(row), key=lambda z: compute_norm(z - row, 2)) for row in x]
    )


def _make_sparse_projection(k, project=lambda values: values):
    def get_candidates(row):
        for support in map(list, itertools.combinations(range(len(row)), k)):
            z = np.zeros_like(row)
            z[support] = project(row[support])
            yield z

    return _make_row_projection(get_candidates)


def _project_onto_l1_faces(row):
    return (
        sign * project_simplex(sign * row, 3.0)
        for sign in map(np.array, itertools.product([-1, 1], repeat=4))
    )


def _map_singular_values(x, fn):
    u, values, vh = np.linalg.svd(x, full_matrices=False)
    return u * fn(values, np.linalg.det(u @ vh) if len(u) == len(vh) else 1) @ vh


def _compute_gram_error(x):
    return x.T @ x - np.eye(x.shape[1])


def _make_circulant_matrix(kernel):
    """Return the matrix of a circular convolution of length 5."""
    shifts = (np.roll(np.eye(5), tap, 1) for tap in range(3))
    return sum(cp.kron(shift, kernel[tap]) for tap, shift in enumerate(shifts))


_rng = np.random.default_rng(1)
W, G = _rng.normal(size=(7, 4)) * (_rng.random((7, 4)) > 0.1), _rng.normal(size=(9, 4))
A, B, H = np.vstack([G[:2], G[0] + G[1]]), np.array([0.1, 0.2, 0.3]), _rng.uniform(0.3, 1, 9)
ROW_SUMS, COLUMN_SUMS, SQUARE_SHAPE = np.arange(7) / 7, np.array([0.5, 1, 1.25, 0.25]), (5, 5)
_CORE_CONSTRAINTS = {
    "NonNegative": lambda z: [z >= 0],
    "Box": lambda z: [z >= -0.2, z <= 0.3],
    "L2Ball": lambda z: [cp.norm(z, "fro") <= 1.1],
    "L2Ball-per": lambda z: [cp.norm(z, 2, axis=0) <= 0.7],
    "L2Ball-center": lambda z: [cp.norm(z - 0.25, "fro") <= 1],
    "L1Ball": lambda z: [cp.sum(cp.abs(z)) <= 2],
    "L1Ball-center": lambda z: [cp.sum(cp.abs(z - 0.25)) <= 1],
    "Simplex": lambda z: [z >= 0, cp.sum(z) == 1],
    "Simplex-axis": lambda z: [z >= 0, cp.sum(z, axis=1) == 2],
}
_CORE_RESIDUALS = {"L2Sphere": lambda x: compute_norm(x, 2) - 1, "Stiefel": _compute_gram_error}
SETS = {
    **{
        name: Case(make_set, _CORE_CONSTRAINTS[name])
        if name in _CORE_CONSTRAINTS
        else Case(make_set, projection=projection, residual=_CORE_RESIDUALS[name])
        for name, (make_set, projection) in CORE_SET_FACTORIES.items()
    },
    "LinfBall": Case(lambda: sets.LinfBall(0.3, center=W), lambda z: [cp.abs(z - W) <= 0.3]),
    "L1Sphere": Case(
        lambda: sets.L1Sphere(3.0, axis=1),
        projection=_make_row_projection(_project_onto_l1_faces),
        residual=lambda x: compute_norm(x, 1, 1) - 3,
    ),
    "L2Shell": Case(
        lambda: sets.L2Shell(1.3, 2.0, axis=1),
        projection=lambda x: project_l2_sphere(x, compute_norm(x, 2, 1).clip(1.3, 2), 1),
        residual=lambda x: compute_norm(x, 2, 1) - compute_norm(x, 2, 1).clip(1.3, 2),
    ),
    "GroupL1Ball": Case(
        lambda: sets.GroupL1Ball(2.0, group_axis=1), lambda z: [cp.sum(cp.norm(z, 2, axis=1)) <= 2]
    ),
    "SecondOrderCone": Case(
        lambda: sets.SecondOrderCone(axis=1), lambda z: [cp.norm(z[:, :3], 2, axis=1) <= z[:, 3]]
    ),
    "Hyperplane": Case(lambda: sets.Hyperplane(W, 3.0), lambda z: [cp.sum(cp.multiply(W, z)) == 3]),
    "Halfspace": Case(
        lambda: sets.Halfspace(W, -0.5, axis=0),
        lambda z: [cp.sum(cp.multiply(W, z), axis=0) <= -0.5],
    ),
    "Span": Case(lambda: sets.Span(A, axis=1), lambda z: [z @ null_space(A) == 0]),
    "Affine": Case(lambda: sets.Affine(A, B, axis=1), lambda z: [z @ A.T == np.tile(B, (7, 1))]),
    "CappedSimplex": Case(
        lambda: sets.CappedSimplex(0.3, axis=0),
        lambda z: [z >= 0, z <= 0.3, cp.sum(z, axis=0) == 1],
    ),
    "BoxSection": Case(
        lambda: sets.BoxSection(-0.5, np.array([0.5, 1, np.inf, 2]), W, 3.0),
        lambda z: [
            z >= -0.5,
            z[:, 0] <= 0.5,
            z[:, 1] <= 1,
            z[:, 3] <= 2,
            cp.sum(cp.multiply(W, z)) == 3,
        ],
    ),
    "Polyhedron": Case(
        lambda: sets.Polyhedron(G, H, np.ones(4), 0.1, axis=1),
        lambda z: [
            z @ G.T <= np.tile(H, (7, 1)),
            cp.sum(z, axis=1) == 0.1,
        ],
    ),
    "Monotone": Case(lambda: sets.Monotone(axis=0), lambda z: [z[1:] >= z[:-1]]),
    "Sparse": Case(lambda: sets.Sparse(2, axis=1), projection=_make_sparse_projection(2)),
    "NMSparse": Case(lambda: sets.NMSparse(2, 4, axis=1), projection=_make_sparse_projection(2)),
    "SparseSimplex": Case(
        lambda: sets.SparseSimplex(2, 3.0, axis=1),
        projection=_make_sparse_projection(2, functools.partial(project_simplex, total=3.0)),
    ),
    "SpectralBall": Case(lambda: sets.SpectralBall(2.0), lambda z: [cp.sigma_max(z) <= 2]),
    "ConvSpectralBall": Case(
        lambda: sets.ConvSpectralBall(2.0, (5,)),
        lambda z: [cp.sigma_max(_make_circulant_matrix(z)) <= 2],
        shape=(3, 2, 3),
    ),
    "NuclearBall": Case(
        lambda: sets.NuclearBall(3.0), lambda z: [cp.normNuc(z) <= 3], shape=(4, 7)
    ),
    "LowRank": Case(
        lambda: sets.LowRank(2),
        projection=lambda x: _map_singular_values(x, lambda values, _: values * [1, 1, 0, 0]),
    ),
    "PSD": Case(
        lambda: sets.PSD(0.1, 1.0),
        lambda z: [z == z.T, z >> 0.1 * np.eye(5), z << np.eye(5)],
        shape=SQUARE_SHAPE,
    ),
    "Symmetric": Case(lambda: sets.Symmetric(), lambda z: [z == z.T], shape=SQUARE_SHAPE),
    "SkewSymmetric": Case(lambda: sets.SkewSymmetric(), lambda z: [z == -z.T], shape=SQUARE_SHAPE),
    "Rotation": Case(
        lambda: sets.Rotation(),
        projection=lambda x: _map_singular_values(x, lambda _, det: [1, 1, 1, 1, det]),
        residual=lambda x: np.append(_compute_gram_error(x), 1 - np.sign(np.linalg.det(x))),
        shape=SQUARE_SHAPE,
    ),
    "Birkhoff": Case(
        lambda: sets.Birkhoff(),
        lambda z: [z >= 0, cp.sum(z, axis=0) == 1, cp.sum(z, axis=1) == 1],
        shape=SQUARE_SHAPE,
    ),
    "Transport": Case(
        lambda: sets.Transport(ROW_SUMS, COLUMN_SUMS),
        lambda z: [z >= 0, cp.sum(z, axis=1) == ROW_SUMS, cp.sum(z, axis=0) == COLUMN_SUMS],
    ),
    "Intersection": Case(
        lambda: sets.Intersection(sets.L2Ball(1.5), sets.Box(-0.2, 0.5), sets.L1Ball(1.5, axis=0)),
        lambda z: [cp.norm(z, "fro") <= 1.5, z >= -0.2, z <= 0.5, cp.norm(z, 1, axis=0) <= 1.5],
    ),
    "Intersection-splitting": Case(
        lambda: sets.Intersection(
            sets.L2Ball(0.6, axis=1), sets.Box(-0.2, 0.5), sets.Hyperplane(1, 0.5, axis=0)
        ),
        lambda z: [cp.norm(z, 2, axis=1) <= 0.6, z >= -0.2, z <= 0.5, cp.sum(z, axis=0) == 0.5],
    ),
}
"""Every public set needs an entry here."""

ITERATIVE = ["Polyhedron", "ConvSpectralBall", "Birkhoff", "Transport", "Intersection-splitting"]
ELEMENTWISE = ["NonNegative", "Box", "LinfBall"]
EXACT = [
    *ELEMENTWISE,
    "Sparse",
    "NMSparse",
    *(n for n in SETS if n.startswith(("L1Ball", "L2Ball"))),
]
"""The sets whose projection is exactly feasible and leaves every feasible point unchanged."""
EXACTLY_FEASIBLE = {*EXACT, *(name for name in SETS if "Ball" in name)}
"""The sets whose projection has a residual of 0 in float64."""
