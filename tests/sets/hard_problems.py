"""Seeded families of ill-conditioned and degenerate projections, with float64 references.

A family maps a random generator to `(make_set, parameters, x, expected)`. The parameters and `x`
are float32, and `expected` is the projection for exactly those values. A family has few shapes,
so that its problems share their compilations.
"""

import functools

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import isotonic_regression, nnls

from projgrad import sets
from tests.reference import project_simplex, to_float64


def project_by_nnls(x, g, h):
    """Solve the least-distance problem as Lawson and Hanson do, by non-negative least squares."""
    x, g, h = map(to_float64, (x, g, h))
    norms = np.linalg.norm(g, axis=1)
    g, h = g / norms[:, None], h / norms
    if not h.any():
        return x - nnls(g.T, x, maxiter=10**5)[0] @ g
    scale = max(abs(x).max(), (g @ x - h).max())
    for _ in range(2):  # The method is accurate if the distance is near `scale`.
        system, target = np.vstack([-g.T, (g @ x - h) / scale]), np.eye(len(x) + 1)[-1]
        residual = system @ nnls(system, target, maxiter=10**5)[0] - target
        shift = -scale * residual[:-1] / residual[-1]
        scale = np.linalg.norm(shift) or scale
    return x + shift


def _sample_input(rng, *shape):
    return np.float32(rng.normal(size=shape) * 10 ** rng.uniform(-1, 3))


def _sample_rows(rng):
    row_count, length = [(12, 20), (60, 20)][rng.integers(2)]
    return rng.normal(size=(row_count, length)), rng.uniform(0, 1, row_count)


def _make_polyhedron_problem(rng, g, h, x=None):
    g, h = np.float32(g), np.float32(h)
    x = _sample_input(rng, g.shape[1]) if x is None else np.float32(x)
    return sets.Polyhedron, (g, h), x, project_by_nnls(x, g, h)


def sample_scaled_rows(rng):
    g, h = _sample_rows(rng)
    scales = 10 ** rng.uniform(-3, 3, len(h))
    return _make_polyhedron_problem(rng, g * scales[:, None], h * scales)


def sample_scaled_columns(rng):
    g, h = _sample_rows(rng)
    g = g * 10 ** rng.uniform(-3, 3, g.shape[1]) * 10 ** rng.uniform(-3, 3, (len(h), 1))
    return _make_polyhedron_problem(rng, g, h * rng.integers(2))


def sample_nearly_parallel_rows(rng):
    g, h = _sample_rows(rng)
    angle = 10 ** rng.uniform(-7, -1)
    g = g[rng.integers(3, size=len(h))] + angle * rng.normal(size=g.shape)
    return _make_polyhedron_problem(rng, g, 1 + angle * h)


def sample_redundant_rows(rng):
    g, h = _sample_rows(rng)
    weights = np.vstack([np.eye(6), rng.integers(0, 2, (len(h) - 6, 6)) * rng.uniform(size=6)])
    weights[~weights.any(1), 0] = 1
    return _make_polyhedron_problem(rng, weights @ g[:6], weights @ h[:6])


def sample_all_active_rows(rng):
    g, _ = _sample_rows(rng)
    g[:, 0], vertex = abs(g[:, 0]), rng.normal(size=g.shape[1])
    return _make_polyhedron_problem(rng, g, g @ vertex, vertex + rng.uniform(size=len(g)) @ g)


def sample_cone(rng):
    g, h = _sample_rows(rng)
    return _make_polyhedron_problem(rng, g, 0 * h)


def sample_thin_polyhedron(rng):
    """Return wedges or slabs, with an angle or a width from 1e-5 to 0.1."""
    g, h = _sample_rows(rng)
    half, width = len(h) // 2, 10 ** rng.uniform(-5, -1)
    g[half:] = -g[:half] + rng.integers(2) * width * g[half:]
    return _make_polyhedron_problem(rng, g, width * h)


def sample_single_point(rng):
    """Return rows that leave one point, or none after rounding."""
    g, point = rng.normal(size=(60, 20)), rng.normal(size=20)
    g[-1] = -g[:-1].sum(0)
    x = _sample_input(rng, 20) + np.float32(point)
    return sets.Polyhedron, (np.float32(g), np.float32(g @ point)), x, point


def sample_redundant_equations(rng):
    """Return equations of rank 4 that rounding has made independent."""
    g, h = rng.normal(size=(12, 20)), rng.uniform(size=12)
    a, point = np.float32(rng.normal(size=(4, 20))), rng.normal(size=20)
    g, h, b = np.float32(g), np.float32(h + g @ point), np.float32(a @ point)
    weights, x = np.vstack([np.eye(4), rng.normal(size=(3, 4))]), _sample_input(rng, 20)
    expected = project_by_nnls(x, np.vstack([g, a, -a]), np.hstack([h, b, -b]))
    return sets.Polyhedron, (g, h, np.float32(weights @ a), np.float32(weights @ b)), x, expected


def sample_budget(rng):
    prices = 10 ** rng.uniform(0, 6, 20)
    g, h = np.vstack([-np.eye(20), prices]), np.append(np.zeros(20), 100)
    return _make_polyhedron_problem(rng, g, h)


def sample_differences(rng, order):
    grid = np.linspace(-1, 1, 200)
    x = np.polyval(rng.normal(size=5), grid) + 10 ** rng.uniform(-3, 1) * rng.normal(size=200)
    g = np.diff(np.eye(200), order, axis=0) * rng.choice([-1, 1])
    return _make_polyhedron_problem(rng, g, np.zeros(len(g)), x)


def project_transport_by_nnls(x, row_sums, column_sums):
    """Project onto the transport polytope, in coordinates of the equations' null space."""
    row_sums, column_sums = to_float64(row_sums), to_float64(column_sums)
    base = np.outer(row_sums, column_sums / column_sums.sum()).ravel()
    basis = np.kron(*(null_space(np.ones((1, size))) for size in x.shape))
    # The margin keeps the set non-empty under the reference's own rounding.
    margin = 1e-9 * row_sums.max()
    shift = project_by_nnls((to_float64(x).ravel() - base) @ basis, -basis, base + margin)
    return (base + basis @ shift).reshape(x.shape)


def sample_transport(rng, orders):
    """Return sums that span the given number of orders of magnitude."""
    shape = [(12, 12), (7, 16)][rng.integers(2)]
    sums = (10 ** -rng.permutation(np.linspace(0, orders, size)) for size in shape)
    sums = tuple(np.float32(part / part.sum()) for part in sums)
    x = _sample_input(rng, *shape) / 10
    return sets.Transport, sums, x, project_transport_by_nnls(x, *sums)


def sample_birkhoff(rng):
    x = _sample_input(rng, 12, 12)
    x = np.round(x / abs(x).max() * 3) if rng.integers(3) == 0 else x  # Ties.
    return sets.Birkhoff, (), x, project_transport_by_nnls(x, np.ones(12), np.ones(12))


def _bisect(is_feasible):
    """Return the least non-negative multiplier for which `is_feasible` holds."""
    low, high = 1e-30, 1e30
    for _ in range(70):
        middle = np.sqrt(low * high)
        low, high = (low, middle) if is_feasible(middle) else (middle, high)
    return high


def _make_budget(prices):
    return sets.Intersection(sets.NonNegative(), sets.Halfspace(prices, 100.0))


def sample_box_halfspace(rng):
    prices, x = np.float32(10 ** rng.uniform(0, 6, 20)), _sample_input(rng, 20)
    multiplier = _bisect(lambda t: to_float64(prices) @ np.maximum(x - t * prices, 0) <= 100)
    return _make_budget, (prices,), x, np.maximum(x - multiplier * prices, 0)


def _make_two_budgets(prices):
    return sets.Intersection(_make_budget(prices[0]), sets.Halfspace(prices[1], 100.0))


def sample_two_budgets(rng):
    spread = 10 ** rng.uniform(-6, 0) * rng.normal(size=(2, 20))
    prices, x = np.float32(10 ** (rng.uniform(0, 6, 20) + spread)), _sample_input(rng, 20)
    g, h = np.vstack([-np.eye(20), prices]), np.append(np.zeros(20), [100, 100])
    return _make_two_budgets, (prices,), x, project_by_nnls(x, g, h)


def _make_l1_box(radius, center):
    return sets.Intersection(sets.L1Ball(radius, center=center), sets.Box(0, 1))


def _make_l2_box(radius, center):
    return sets.Intersection(sets.L2Ball(radius, center=center), sets.Box(0, 1))


def sample_box_ball(rng, order):
    """Return a ball whose center may be outside the box, and which may barely reach it."""
    center = np.float32(rng.uniform(0, 1, 50) + rng.integers(2) * rng.normal(size=50) / 4)
    radius = np.linalg.norm(center - center.clip(0, 1), order) + 10 ** rng.uniform(-3, 1)
    radius, x = np.float32(radius), center + _sample_input(rng, 50)

    def shrink(t):
        y = to_float64(x) - center
        return (center + (y - y.clip(-t, t) if order == 1 else y / (1 + t))).clip(0, 1)

    multiplier = _bisect(lambda t: np.linalg.norm(shrink(t) - center, order) <= radius)
    return [_make_l1_box, _make_l2_box][order - 1], (radius, center), x, shrink(multiplier)


def _make_simplex_ball(radius):
    return sets.Intersection(sets.Simplex(), sets.L2Ball(radius))


def sample_simplex_ball(rng):
    radius, x = np.float32(0.25 + 10 ** rng.uniform(-5, 0)), _sample_input(rng, 16)
    multiplier = _bisect(lambda t: np.linalg.norm(project_simplex(x / (1 + t))) <= radius)
    return _make_simplex_ball, (radius,), x, project_simplex(x / (1 + multiplier))


def _make_three_sets(radius):
    return sets.Intersection(sets.Box(-1, 1), sets.L1Ball(radius), sets.Monotone())


def sample_splitting(rng):
    """Return a case with no exact method. Its projection thresholds that onto `Monotone`."""
    radius, x = np.float32(10 ** rng.uniform(-1, 1)), _sample_input(rng, 16)
    x = np.float32(x + np.linspace(-1, 1, 16) * abs(x).max())
    y = isotonic_regression(to_float64(x)).x
    multiplier = _bisect(lambda t: abs((y - y.clip(-t, t)).clip(-1, 1)).sum() <= radius)
    return _make_three_sets, (radius,), x, (y - y.clip(-multiplier, multiplier)).clip(-1, 1)


FAMILIES = {
    "scaled rows": sample_scaled_rows,
    "scaled columns": sample_scaled_columns,
    "nearly parallel": sample_nearly_parallel_rows,
    "redundant": sample_redundant_rows,
    "all active": sample_all_active_rows,
    "cone": sample_cone,
    "thin": sample_thin_polyhedron,
    "single point": sample_single_point,
    "redundant equations": sample_redundant_equations,
    "budget": sample_budget,
    **{f"difference {k}": functools.partial(sample_differences, order=k) for k in (1, 2, 3)},
    **{f"transport {k}": functools.partial(sample_transport, orders=k) for k in (1, 6, 30)},
    "Birkhoff": sample_birkhoff,
    "box and halfspace": sample_box_halfspace,
    "two budgets": sample_two_budgets,
    **{f"box and L{k} ball": functools.partial(sample_box_ball, order=k) for k in (1, 2)},
    "simplex and ball": sample_simplex_ball,
    "splitting": sample_splitting,
}
