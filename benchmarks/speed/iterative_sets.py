"""The iterative sets against JAXopt, qpax and bisection. Errors are from float64."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qpax
from jax import Array, lax

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.harness.timing import PEER_COLUMNS, compare_with_peer, time_interleaved
from projgrad import sets

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import jaxopt

KEY_FIELDS = ("set", "input", "peer")
COLUMNS = {
    "Set": "{set}",
    "Input": "{input}",
    "Against": "{peer}",
    **PEER_COLUMNS,
    "Error": "{error:.0e} / {peer_error:.0e}",
}

PEER_TOLERANCES = 1e-3, 1e-4, 1e-5, 1e-6
MAX_PEER_ERROR = 1e-5
"""A peer gets its loosest tolerance that reaches this error, or else its most accurate one."""
STEP_COUNT, LEARNING_RATE = 100, 0.01


class Case(NamedTuple):
    """Two functions of `x`. The peer also takes a tolerance."""

    labels: tuple[str, str, str]
    function: Callable[[Array], Array]
    peer: Callable[[Array, Array], Array]
    x: np.ndarray
    min_speedup: float
    step_count: int = 1


def _sample_normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _project_by_osqp(constraint: Any, x: Array, tolerance: Array, start: Any) -> tuple[Array, Any]:
    """JAXopt's `projection_polyhedron`, with a tolerance and a warm start."""
    g, h, a, b = map(jnp.asarray, (constraint.G, constraint.h, constraint.A, constraint.b))
    solver = jaxopt.OSQP(
        matvec_Q=lambda _, v: v, tol=tolerance, check_primal_dual_infeasability=False
    )
    solution = solver.run(start, (None, -x), (a, b), (g, h)).params
    return solution.primal, solution


def _project_by_qpax(constraint: Any, x: Array, tolerance: Array, start: Any) -> tuple[Array, Any]:
    matrices = map(jnp.asarray, (constraint.A, constraint.b, constraint.G, constraint.h))
    return qpax.solve_qp(jnp.eye(len(x)), -x, *matrices, solver_tol=tolerance)[0], None


def _train(step_fn: Callable, carry: tuple, targets: Array) -> Array:
    """Take projected SGD steps toward each of the noisy `targets`."""

    def body_fn(carry: tuple, target: Array) -> tuple:
        return step_fn(*carry, LEARNING_RATE * (target - carry[0])), None

    return lax.scan(body_fn, carry, targets)[0][0]


def _make_polyhedron_cases(row_count: int, length: int) -> Iterator[Case]:
    g, a, x = (_sample_normal(i, *s, length) for i, s in enumerate([[row_count], [2], []]))
    constraint = sets.Polyhedron(g, abs(_sample_normal(3, row_count)), a, np.zeros(2, np.float32))
    tx, size = pg.project_onto(constraint), f"{row_count} rows of {length}"

    def step_fn(params: Array, state: Any, update: Array) -> tuple:
        update, state = tx.update(update, state, params)
        return optax.apply_updates(params, update), state

    def train(targets: Array) -> Array:
        params = start.astype(targets.dtype)
        return _train(step_fn, (params, tx.init(params)), targets)

    def train_peer(project: Callable, targets: Array, tolerance: Array) -> Array:
        carry = start, project(start, tolerance, None)[1]
        return _train(lambda z, s, u: project(z + u, tolerance, s), carry, targets)

    start = constraint.project(x)
    targets = x + _sample_normal(4, STEP_COUNT, length) / 3
    for name, solver in ("JAXopt", _project_by_osqp), ("qpax", _project_by_qpax):
        project = functools.partial(solver, constraint)

        def peer(x: Array, tolerance: Array, project: Callable = project) -> Array:
            return project(x, tolerance, None)[0]

        yield Case(("Polyhedron", size, name), constraint.project, peer, x, 2)
        labels = "Polyhedron", f"{size}, a step", name
        yield Case(labels, train, functools.partial(train_peer, project), targets, 10, STEP_COUNT)


def _project_by_lbfgs(sums: tuple, x: Array, tolerance: Array) -> Array:
    solver = functools.partial(jaxopt.LBFGS, tol=tolerance, maxiter=500, linesearch="zoom")
    return jaxopt.projection.projection_transport(x, tuple(map(jnp.asarray, sums)), solver)


def _project_by_bisection(order: int, radius: float, center: Array, x: Array, _: Array) -> Array:
    offset = x - center

    def shrink(t: Array) -> Array:
        shrunk = offset - jnp.clip(offset, -t, t) if order == 1 else offset * (1 - t)
        return jnp.clip(center + shrunk, 0, 1)

    def body_fn(_: Array, bracket: tuple) -> tuple:
        middle = (bracket[0] + bracket[1]) / 2
        is_inside = (abs(shrink(middle) - center) ** order).sum() <= radius**order
        return jnp.where(is_inside, bracket[0], middle), jnp.where(is_inside, middle, bracket[1])

    high = abs(offset).max() if order == 1 else jnp.ones((), x.dtype)
    return shrink(lax.fori_loop(0, 36, body_fn, (0 * high, high))[1])


def _generate_cases() -> Iterator[Case]:
    for shape in (20, 50), (200, 100):
        yield from _make_polyhedron_cases(*shape)
    for n in 10, 100, 500:
        sums = np.random.default_rng(1).uniform(0.5, 1.5, (2, n))
        sums = np.float32(sums / sums.mean(1, keepdims=True))
        cases = [(sets.Birkhoff(), np.ones((2, n)), ""), (sets.Transport(*sums), sums, "")]
        if n == 10:  # With larger matrices, JAXopt takes seconds and does not converge.
            cases.append((sets.Transport(*sums / n), sums / n, ", total 1"))
        for constraint, marginals, suffix in cases:
            peer = functools.partial(_project_by_lbfgs, marginals)
            labels = type(constraint).__name__, f"{n}x{n}{suffix}", "JAXopt"
            yield Case(labels, constraint.project, peer, _sample_normal(0, n, n), 3)
    for size in 32, 224:
        image = np.float32(np.random.default_rng(1).uniform(size=(size, size, 3)))
        for order, ball, radius in (1, sets.L1Ball, 12.0), (2, sets.L2Ball, 3.0):
            constraint = sets.Intersection(ball(radius, center=image), sets.Box(0, 1))
            peer = functools.partial(_project_by_bisection, order, radius, image)
            labels = f"Box and {ball.__name__}", f"{size}x{size}x3", "36 bisections"
            yield Case(
                labels, constraint.project, peer, image + _sample_normal(2, *image.shape) / 4, 1
            )


def _tune_peer(peer: Callable, x: Array, expected: np.ndarray) -> float:
    errors, compiled = {}, jax.jit(peer)
    for tolerance in PEER_TOLERANCES:
        errors[tolerance] = np.nan_to_num(abs(compiled(x, tolerance) - expected).max(), nan=np.inf)
        if errors[tolerance] <= MAX_PEER_ERROR:
            break
    return min(errors, key=errors.__getitem__)


def generate_rows(config: Config) -> Iterator[Row]:
    for labels, function, peer, x, min_speedup, step_count in _generate_cases():
        if not config.is_selected(*labels):
            continue
        with jax.enable_x64():
            expected = np.asarray(function(np.float64(x)))
        x = jnp.asarray(x)
        timings = time_interleaved((function, (x,)), (peer, (x, _tune_peer(peer, x, expected))))
        error, peer_error = (abs(np.asarray(t.result) - expected).max() for t in timings)
        if not error <= 2e-6:
            raise AssertionError(f"{labels}: the error must be at most 2e-6, got {error}.")
        timings = [timing._replace(seconds=timing.seconds / step_count) for timing in timings]
        row = dict(zip(KEY_FIELDS, labels, strict=True)) | compare_with_peer(*timings, min_speedup)
        yield row | {"error": error, "peer_error": peer_error}
