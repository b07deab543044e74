"""Every solver, oracle and loss in every call mode. "Step" is Adam on the gradient."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.speed._call_modes import CALL_MODE_COLUMNS, Workload, time_call_modes
from benchmarks.speed.solvers import make_grid_edges
from projgrad import oracles, solvers

IS_SLOW = True
COLUMNS = {"Function": "{function}", **CALL_MODE_COLUMNS}

BATCH_SIZE = 32


def _get_length(relative_size: float) -> int:
    return max(round(1000 * relative_size), 10)


def _make_solver_workload(
    make_solver: Callable[[int], tuple[Callable, tuple[int, ...]]], relative_size: float
) -> Workload:
    """Wrap a solver in `differentiable_argmax`, which adds a gradient and keeps its value."""
    solver, shape = make_solver(_get_length(relative_size))
    return Workload(pg.differentiable_argmax(solver, -1.0), (BATCH_SIZE, *shape))


def _make_chain_workload(relative_size: float) -> Workload:
    layer = pg.differentiable_argmax(solvers.Chain(), -1.0)
    return Workload(
        lambda x: layer((x, jnp.eye(10)))[0], (BATCH_SIZE, _get_length(relative_size) // 10, 10)
    )


def _make_grid_solver(make_solver: Callable, n: int) -> tuple[solvers.Solver, tuple[int]]:
    edges = make_grid_edges(round((n / 2) ** 0.5) + 1)
    return make_solver(edges), (len(edges),)


def _compute_argmax_on_host(scores: np.ndarray) -> np.ndarray:
    return np.arange(scores.size) == scores.argmax()


SOLVERS = {
    "Argmax": lambda n: (solvers.Argmax(), (n,)),
    "TopK": lambda n: (solvers.TopK(n // 10), (n,)),
    "Knapsack": lambda n: (solvers.Knapsack(np.arange(n) % 20 + 1, 100), (n,)),
    "Alignment": lambda n: (solvers.Alignment(), (n // 5, 2 if n < 50 else 10)),
    "Assignment": lambda n: (solvers.Assignment(), (round(n**0.5),) * 2),
    "BestPath": functools.partial(
        _make_grid_solver, lambda edges: solvers.BestPath(edges, 0, edges.max())
    ),
    "SpanningTree": functools.partial(_make_grid_solver, solvers.SpanningTree),
    "GridPath": lambda n: (solvers.GridPath(), (round(n**0.5),) * 2),
    "Arborescence": lambda n: (solvers.Arborescence(), (round(n**0.5), round(n**0.5) + 1)),
    "Custom": lambda n: (solvers.Custom(lambda scores: scores > 0), (n,)),
    "External": lambda n: (solvers.External(_compute_argmax_on_host), (n,)),
}


def _make_direct_loss(oracle: oracles.Oracle, eps: float | str) -> Callable[[Array, Array], Array]:
    return lambda scores, targets: pg.direct_loss(
        scores, targets, oracle, eps, key=jax.random.key(0)
    )


def _sample_labels(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.integers(0, n, BATCH_SIZE)


def _sample_binary_labels(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.permuted(np.tile(np.arange(n) % 10 == 0, (BATCH_SIZE, 1)), axis=1)


def _sample_utilities(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.random((BATCH_SIZE, n), np.float32)


_AP, _TOP_K = oracles.AveragePrecision(), solvers.TopK(5)
LOSSES = {
    "Multiclass": (_make_direct_loss(oracles.Multiclass(), -3.0), _sample_labels),
    "Multiclass, auto": (_make_direct_loss(oracles.Multiclass(), "auto"), _sample_labels),
    "Enumerated": (_make_direct_loss(oracles.Enumerated(), -3.0), _sample_utilities),
    "AveragePrecision": (_make_direct_loss(_AP, 1.0), _sample_binary_labels),
    "AveragePrecision, eps < 0": (_make_direct_loss(_AP, -1.0), _sample_binary_labels),
    "NDCG": (_make_direct_loss(oracles.NDCG(), 1.0), _sample_binary_labels),
    "NDCG(10), auto": (_make_direct_loss(oracles.NDCG(10), "auto"), _sample_binary_labels),
    "F1": (_make_direct_loss(oracles.F1(), -100.0), _sample_binary_labels),
    "Hamming(TopK)": (_make_direct_loss(oracles.Hamming(_TOP_K), -3.0), _sample_binary_labels),
    "Regret(TopK)": (_make_direct_loss(oracles.Regret(_TOP_K), -10.0), _sample_utilities),
    "ap_loss": (pg.ap_loss, _sample_binary_labels),
    "perceptron_loss": (
        functools.partial(pg.perceptron_loss, oracle=oracles.Multiclass()),
        _sample_labels,
    ),
    "structured_hinge_loss": (
        functools.partial(pg.structured_hinge_loss, oracle=_AP),
        _sample_binary_labels,
    ),
}


def _make_loss_workload(
    loss_fn: Callable, sample_targets: Callable, relative_size: float
) -> Workload:
    # The barrier prevents XLA from constant-folding operations on `targets`.
    targets = sample_targets(np.random.default_rng(1), _get_length(relative_size))
    return Workload(
        lambda scores: loss_fn(scores, jax.lax.optimization_barrier(targets)),
        (BATCH_SIZE, _get_length(relative_size)),
    )


def _make_boundary_workload(relative_size: float) -> Workload:
    frame_count = max(_get_length(relative_size) // 10, 10)
    symbols = np.tile(np.arange(frame_count) * 10 // frame_count, (BATCH_SIZE, 1))
    loss_fn = _make_direct_loss(oracles.BoundaryError(), -30.0)
    return Workload(lambda scores: loss_fn(scores, symbols), (BATCH_SIZE, frame_count, 10))


def generate_rows(config: Config) -> Iterator[Row]:
    factories = {
        name: functools.partial(_make_solver_workload, make_solver)
        for name, make_solver in SOLVERS.items()
    }
    factories |= {"Chain": _make_chain_workload, "BoundaryError": _make_boundary_workload}
    factories |= {
        name: functools.partial(_make_loss_workload, *case) for name, case in LOSSES.items()
    }
    for name, make_workload in factories.items():
        if config.is_selected(name):
            yield {"function": name} | time_call_modes(make_workload)
