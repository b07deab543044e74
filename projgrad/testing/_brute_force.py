"""Test a solver or an oracle against brute force, on an instance small enough to enumerate.

Both checks run under `jit` and `vmap`, on scores that are random, tied, tiny, large and padded.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from projgrad._core.pytrees import PyTree, as_arrays
from projgrad.oracles import Oracle
from projgrad.oracles._linear import LinearOracle
from projgrad.protocols import SupportsTruth
from projgrad.solvers._functions import as_solver


class _OutputTable:
    """The features of every output, as the rows of a matrix."""

    def __init__(self, features: Iterable[PyTree]) -> None:
        if not (features := list(features)):
            raise ValueError("Brute force needs at least one output.")
        self.unravel: Any = ravel_pytree(jax.tree.map(jnp.float32, as_arrays(features[0])))[1]
        rows = [np.hstack(list(map(np.ravel, jax.tree.leaves(y)))) for y in features]
        self.rows = np.array(rows, np.float64)

    def sample_scores(self, count: int, seed: int, feasible_rows: Any = slice(None)) -> np.ndarray:
        """Return rows of scores. Those with `-inf` keep one of `feasible_rows` selectable."""
        rng, shape = np.random.default_rng(seed), (count, self.rows.shape[1])
        normal = rng.normal(size=(4, *shape))
        is_unused = rng.choice(self.rows[feasible_rows], count) == 0
        masked = np.where(is_unused & (rng.random(shape) < 0.3), -np.inf, normal[3])
        tied, zeros = rng.integers(-1, 2, shape), np.zeros(shape)[:1]
        families = normal[0], tied, normal[1] * 1e-3, normal[2] * 1e3, masked, zeros
        return np.concatenate(families).astype(np.float32)

    def vectorize(self, fn: Callable[..., tuple[PyTree, Any]]) -> Callable[..., list[np.ndarray]]:
        """Convert `fn(scores, eps)` to a function from rows of scores to features and losses."""

        def solve_row(row: Any, eps: Any) -> tuple[Any, Any]:
            features, loss = fn(self.unravel(row), eps)
            return ravel_pytree(jax.tree.map(jnp.float32, features))[0], loss

        compiled = jax.jit(jax.vmap(solve_row, (0, None)))
        return lambda rows, eps=0: [np.asarray(x, float) for x in compiled(rows, np.float32(eps))]

    def assert_optimal(
        self, name: str, scores: np.ndarray, actual: np.ndarray, offsets: Any, exact: bool = True
    ) -> np.ndarray:
        """Assert that `actual` maximizes `score + offsets`. Returns a mask of the matching rows."""
        finite = np.where(np.isinf(scores), 0, scores).astype(np.float64)
        is_feasible = ~self.rows[:, np.isinf(scores)].any(1)
        values = np.where(is_feasible, self.rows @ finite + offsets, -np.inf)
        tolerance = 1e-5 * ((abs(self.rows) @ abs(finite)).max() + np.abs(offsets).max())
        is_optimal = values >= values.max() - tolerance
        if (matches := is_optimal & (abs(self.rows - actual) <= 1e-5).all(1)).any():
            return matches
        if not exact and abs(actual @ finite - values.max()) <= tolerance:
            return is_optimal
        raise AssertionError(
            f"{name} is not the best output.\nScores: {self.unravel(scores)}\n"
            f"Actual: {self.unravel(np.float32(actual))}\n"
            f"Expected: {self.unravel(np.float32(self.rows[values.argmax()]))}"
        )


def check_solver(
    solver: Callable[[Any], Any], structures: Iterable[PyTree], *, trials: int = 30, seed: int = 0
) -> None:
    """Check that a solver returns the highest-scoring of `structures`.

    Args:
        solver: From `pg.solvers`, or a JAX function of one example.
        structures: The indicator of every feasible structure of one instance.
        trials: The number of score vectors of each kind.
        seed: The random seed of the scores.

    Raises:
        AssertionError: With the first scores for which the solver is wrong.

    Examples:
        >>> import itertools
        >>> check_solver(lambda scores: scores > 0, itertools.product([0, 1], repeat=3))
    """
    table, solve = _OutputTable(structures), as_solver(solver)
    scores = table.sample_scores(trials, seed)
    scores = -abs(scores) if solve.clips_scores else scores
    results, _ = table.vectorize(lambda s, _: (solve(s), 0))(scores)
    for row, actual in zip(scores, results, strict=True):
        table.assert_optimal("The solver's result", row, actual, 0)


def _limit_scores(oracle: Any, rows: np.ndarray, unravel: Any, target: PyTree, eps: float) -> Any:
    """For a solver that clips positive scores, return `rows` that `eps` keeps non-positive."""
    if not (isinstance(oracle, LinearOracle) and oracle.solver.clips_scores):
        return rows
    costs = ravel_pytree(oracle._compute_costs(unravel(rows[0]), target))[0]
    return np.float32(-abs(rows) - np.maximum(eps * np.asarray(costs), 0))


def check_oracle(
    oracle: Oracle,
    target: PyTree,
    outputs: Iterable[tuple[PyTree, float]],
    *,
    eps: Iterable[float] = (-30.0, -2.0, -0.3, 0.0, 0.3, 2.0, 30.0),
    trials: int = 30,
    seed: int = 0,
) -> None:
    """Check that an oracle maximizes `score + eps * loss`, and that `truth` has the lowest loss.

    With eps = 0, the oracle may average the features of tied outputs.

    Args:
        oracle: From `pg.oracles`, or your own.
        target: One example's target.
        outputs: The pair `(features, task loss)` of every output for that target.
        eps: The values to test. They are traced.
        trials: The number of score vectors of each kind.
        seed: The random seed of the scores.

    Raises:
        AssertionError: With the first scores for which the oracle is wrong.

    Examples:
        >>> check_oracle(pg.oracles.Multiclass(), 1, [([1, 0], 1.0), ([0, 1], 0.0)])
    """
    features, values = zip(*outputs, strict=True)
    table, losses, target = _OutputTable(features), np.array(values, np.float64), as_arrays(target)
    scores = samples = table.sample_scores(trials, seed, [losses.argmin()])
    solve = table.vectorize(lambda scores, eps: oracle.solve(scores, target, eps))
    for step in eps:
        scores = _limit_scores(oracle, samples, table.unravel, target, step)
        for row, actual, loss in zip(scores, *solve(scores, step), strict=True):
            name = f"The solution at eps = {step}"
            expected = losses[table.assert_optimal(name, row, actual, step * losses, step != 0)]
            if not np.isclose(expected, loss, rtol=1e-5, atol=1e-5).any():
                message = f"The loss at eps = {step} is {loss}, not {expected[0]}."
                raise AssertionError(f"{message}\nScores: {table.unravel(row)}")
    if isinstance(oracle, SupportsTruth):
        truths, _ = table.vectorize(lambda s, _: (oracle.truth(s, target), 0))(scores[:1])
        table.assert_optimal("The truth", 0 * scores[0], truths[0], -losses)
