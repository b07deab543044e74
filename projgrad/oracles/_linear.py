"""Losses that are linear in the structure, so that any solver maximizes `score + eps * loss`."""

import abc
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.dataclass import PyTreeDataclass, dynamic_field
from projgrad._core.pytrees import PyTree
from projgrad._core.validation import is_concrete
from projgrad.oracles import _targets
from projgrad.oracles._protocol import KnownOptimum, Solution
from projgrad.oracles._spread import compute_spread
from projgrad.protocols import AutoEpsRule
from projgrad.solvers import Alignment
from projgrad.solvers._base import bind_context, is_selectable
from projgrad.solvers._batch import set_nan, sum_examples
from projgrad.solvers._functions import FunctionSolver, as_solver


@dataclass(frozen=True, eq=False, repr=False)
class LinearOracle(PyTreeDataclass, abc.ABC):
    solver: Any = dynamic_field()
    auto_eps_rule = AutoEpsRule(score_scale=1.0, eps=-3.0)
    _loss_needs_truth: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._set_field("solver", as_solver(self.solver))

    @property
    def score_ndim(self) -> Any:
        return self.solver.score_ndim

    def share_mask(self, where: Array, batch_ndim: int) -> PyTree:
        return self.solver.share_mask(where, batch_ndim)

    @abc.abstractmethod
    def _compute_costs(self, scores: PyTree, target: PyTree) -> PyTree:
        """Return the loss that selecting each entry adds."""

    @abc.abstractmethod
    def _compute_loss(self, indicator: PyTree, truth: Any, scores: PyTree, target: PyTree) -> Array:
        """Return the task loss of `indicator`. `truth` is None unless `_loss_needs_truth`."""

    def with_context(self, context: PyTree) -> Self:
        return self._replace(solver=bind_context(self.solver, context))

    def solve(self, scores: PyTree, target: PyTree, eps: Array) -> Solution:
        """Return the structure with the highest `score + eps * loss`."""
        (indicator,), truth, _ = self._solve_stacked(scores, target, [(scores, eps)], True)
        return Solution(indicator, self._compute_loss(indicator, truth, scores, target))

    def truth(self, scores: PyTree, target: PyTree) -> PyTree:
        """Return the selectable structure with the lowest loss."""
        return self._solve_stacked(scores, target, [], needs_truth=True)[1]

    def _solve_stacked(
        self,
        scores: PyTree,
        target: PyTree,
        problems: Sequence[tuple[PyTree, Any]],
        needs_loss: bool = False,
        needs_truth: bool = False,
    ) -> tuple[list[PyTree], PyTree, Array]:
        """Solve all `problems` of one example, and find its truth, in one call of the solver.

        A problem is `(samples, eps)`, where `samples` are scores with an optional leading axis.
        Returns the mean indicator of each problem, the truth if needed, and whether the results
        show that the solver does not maximize.
        """
        costs, truth = self._compute_costs(scores, target), None

        def shift_part(eps: Any, samples: Array, cost: Array) -> Array:
            return (samples[None] if samples.ndim == cost.ndim else samples) + eps * cost[None]

        groups = [jax.tree.map(functools.partial(shift_part, e), x, costs) for x, e in problems]
        needs_truth |= needs_loss and self._loss_needs_truth
        if isinstance(target, KnownOptimum):
            truth = jax.tree.map(lambda y, s: y.astype(s.dtype), target.solution, scores)
        elif needs_truth:
            negated = jax.tree.map(lambda s, c: jnp.where(is_selectable(s), -c, s), scores, costs)
            groups.append(jax.tree.map(lambda x: x[None], negated))
        if not groups:
            return [], truth, jnp.asarray(False)

        rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), *groups)
        indicators = jax.vmap(self.solver.best)(rows)
        stops = np.cumsum([0] + [len(jax.tree.leaves(group)[0]) for group in groups])
        means = [
            jax.tree.map(lambda y, rows=slice(*bounds): y[rows].mean(0), indicators)
            for bounds in itertools.pairwise(stops)
        ]
        truth = means.pop() if len(groups) > len(problems) else truth
        is_checked = self._loss_needs_truth and isinstance(self.solver, FunctionSolver)
        return (
            means,
            truth,
            _is_not_maximizer(rows, indicators) if is_checked else jnp.asarray(False),
        )

    def _check_same_shapes(self, scores: PyTree, targets: PyTree, description: str) -> None:
        got, expected = (jax.tree.map(jnp.shape, x) for x in (targets, scores))
        if got != expected:
            raise ValueError(
                f"{type(self).__name__} needs targets in the shape of the scores, {expected} "
                f"({description}), got {got}."
            )


class Regret(LinearOracle):
    """The true score of the best structure minus that of the predicted one.

    With `t` the targets, `loss = sum(t * (solver(t) - solver(scores)))`. The targets are the true
    scores, in the shape of `scores`: for a shortest path, the negated costs. Wrap them in
    `KnownOptimum` if the best structure is known. Otherwise each call solves for it.

    Args:
        solver: From `pg.solvers`, or a JAX function of one example.

    Raises:
        ValueError: If a true score is infinite, or the solver's results show that it minimizes or
            returns indices. If the inputs are traced, the loss is NaN.

    Examples:
        >>> oracle = pg.oracles.Regret(pg.solvers.TopK(2))
        >>> pg.direct_loss([3.0, 2.0, 1.0], [5.0, 1.0, 4.0], oracle, key=jax.random.key(0))
        Array(3., dtype=float32)

    References:
        Elmachtoub and Grigas, Smart "predict, then optimize", 2022.
    """

    _loss_needs_truth = True
    auto_eps_rule = AutoEpsRule(score_scale=2.0, eps=-12.0)

    def check(self, scores: PyTree, targets: PyTree) -> None:
        self.solver.check(scores)
        if isinstance(targets, KnownOptimum):
            targets, solution = targets
            self._check_same_shapes(scores, solution, "the indicator of KnownOptimum's solution")
        self._check_same_shapes(scores, targets, "the true scores")
        if is_concrete(targets) and any(np.isinf(t).any() for t in jax.tree.leaves(targets)):
            raise ValueError("Regret's targets must be finite. To forbid an entry, use `where`.")

    def loss_scale(self, scores: PyTree, target: PyTree) -> Array:
        costs = self._compute_costs(scores, target)
        costs = jax.tree.map(lambda s, c: jnp.where(is_selectable(s), -c, s), scores, costs)
        return compute_spread(costs, 0, is_centered=True).value

    def _compute_costs(self, scores: PyTree, target: PyTree) -> PyTree:
        def negate_part(scores: Array, true_scores: Array) -> Array:
            costs = set_nan(-true_scores.astype(scores.dtype), jnp.isinf(true_scores))
            return jnp.where(is_selectable(scores), costs, 0)

        true_scores = target.true_scores if isinstance(target, KnownOptimum) else target
        return jax.tree.map(negate_part, scores, true_scores)

    def _compute_loss(self, indicator: PyTree, truth: Any, scores: PyTree, target: PyTree) -> Array:
        terms = self._compute_costs(scores, target), indicator, truth
        return sum_examples(jax.tree.map(lambda cost, y, optimum: cost * (y - optimum), *terms))


def _is_not_maximizer(rows: PyTree, indicators: PyTree) -> Array:
    """Return whether the `indicators` show that the solver minimizes, or returns indices.

    Each row of scores is evaluated on its own solution and on the last row's, and conversely. An
    approximate solver may lose some comparisons, so that alone is not an error.
    """

    def flatten(tree: PyTree) -> Array:
        return jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(tree)], 1)

    scores, y = flatten(rows), flatten(indicators)
    scores = jnp.where(jnp.isfinite(scores), scores, 0)
    scores = jnp.stack([scores, -jnp.broadcast_to(scores[-1], scores.shape)])
    gaps = (scores * (y - y[-1:])[None]).sum(-1)
    totals = (abs(scores) * (abs(y) + abs(y[-1:]))[None]).sum(-1) / 2
    minimizes = (gaps < -0.05 * totals).any() & (gaps <= 1e-5 * totals).all()
    size = y.shape[1]
    is_permutation = (y.max() == size - 1) & (y.sum(1) == size * (size - 1) / 2).all() & (size > 2)
    return minimizes | (is_permutation & (gaps < -1e-4 * totals).any())


class _SupervisedOracle(LinearOracle):
    """The targets are the true structure, as an indicator or as a label for each row."""

    @property
    def padding_target(self) -> int:
        return 0 if self.solver.one_per_row else 1

    def check(self, scores: PyTree, targets: PyTree) -> None:
        self.solver.check(scores)
        description = "the indicator of the true structure"
        if self.solver.one_per_row and jax.tree.leaves(targets):
            scores, targets = jax.tree.leaves(scores)[0], jax.tree.leaves(targets)[0]
            if targets.shape == scores.shape[:-1]:
                return _targets.check_class_labels(targets, scores.shape[-1])
            description += f", or integer labels of shape {scores.shape[:-1]}"
        self._check_same_shapes(scores, targets, description)
        jax.tree.map(_targets.check_binary_labels, targets)


def _read_indicator(scores: Array, target: Array) -> Array:
    """Return one part of the true structure, with 0 for padding and NaN for an invalid label."""
    mask = is_selectable(scores)
    if target.shape == scores.shape:
        indicator, has_valid_labels = _targets.read_binary_labels(target, mask)
    else:
        labels, in_range = _targets.read_class_labels(target, scores.shape[-1])
        indicator = mask & jax.nn.one_hot(labels, scores.shape[-1], dtype=bool)
        has_valid_labels = (in_range | ~mask.any(-1)).all()
    return set_nan(indicator.astype(scores.dtype), ~has_valid_labels)


class Hamming(_SupervisedOracle):
    """The Hamming distance to the true indicator: `loss = sum(abs(solver(scores) - targets))`.

    The targets are the true indicator, in the shape of `scores`. For `Argmax`, `Chain`,
    `Alignment`, `Assignment` and `Arborescence` they may be a label for each row, and a wrong
    label counts 2. `Chain`'s transitions do not count.

    Args:
        solver: From `pg.solvers`, or a JAX function of one example.

    Examples:
        >>> oracle = pg.oracles.Hamming(pg.solvers.TopK(2))
        >>> pg.direct_loss([3.0, 2.0, 1.0], [1, 0, 1], oracle, key=jax.random.key(0))
        Array(2., dtype=float32)
    """

    def _read_indicators(self, scores: PyTree, target: PyTree) -> list[Array]:
        """Return the true indicator of the leading parts of `scores`, which the loss counts."""
        parts = jax.tree.leaves(scores)[: 1 if self.solver.one_per_row else None]
        return list(map(_read_indicator, parts, jax.tree.leaves(target), strict=False))

    def _compute_costs(self, scores: PyTree, target: PyTree) -> PyTree:
        parts, structure = jax.tree.flatten(scores)
        costs = [1 - 2 * truth for truth in self._read_indicators(scores, target)]
        return jax.tree.unflatten(structure, costs + list(map(jnp.zeros_like, parts[len(costs) :])))

    def _compute_loss(self, indicator: PyTree, truth: Any, scores: PyTree, target: PyTree) -> Array:
        pairs = zip(jax.tree.leaves(indicator), self._read_indicators(scores, target), strict=False)
        return sum_examples([abs(y - true_y) for y, true_y in pairs])


@dataclass(frozen=True, eq=False, repr=False)
class BoundaryError(_SupervisedOracle):
    """The mean distance, in frames, from each boundary of an `Alignment` to the true boundary.

    The scores are `[..., T, S]`. The targets are each frame's true symbol `[..., T]`, or their
    indicator.

    Examples:
        >>> scores = jnp.array([[0.0, 0.0], [0.0, 1.0], [0.0, 1.0], [0.0, 0.0]])
        >>> oracle = pg.oracles.BoundaryError()
        >>> pg.direct_loss(scores, [0, 0, 0, 1], oracle, key=jax.random.key(0))
        Array(2., dtype=float32)
    """

    solver: Any = dynamic_field(Alignment(), hidden=True)

    def loss_scale(self, scores: Array, target: Array) -> Array:
        return 0.5 / (is_selectable(scores.max(0)).astype(scores.dtype).sum() - 1).clip(1)

    def _compute_costs(self, scores: Array, target: Array) -> Array:
        # The sum over boundaries equals the sum over frames: the area between the two paths.
        symbols = is_selectable(scores.max(0)).astype(scores.dtype).cumsum()[None]
        frame_mask = is_selectable(scores.max(1, keepdims=True))
        truth = _read_indicator(jnp.where(frame_mask, jnp.zeros_like(scores), -jnp.inf), target)
        distances = abs(symbols - (truth * symbols).sum(1, keepdims=True))
        return distances / jnp.maximum(symbols.max() - 1, 1)

    def _compute_loss(self, indicator: Array, truth: Any, scores: Array, target: Array) -> Array:
        return (self._compute_costs(scores, target) * indicator).sum()
