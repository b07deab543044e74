"""Which set constrains which leaves of a parameter tree."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.pytrees import FlatTree, PyTree
from projgrad.penalties._base import sum_penalties
from projgrad.sets import Set
from projgrad.sets._binding import Group, compute_max_violation, project_groups
from projgrad.sets._custom import bind_set


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Jointly:
    """In a rule, makes the matching leaves one vector, where a bare set takes each separately.

    Args:
        set: The set for the joint vector.

    Examples:
        >>> params = {"a": jnp.array([3.0]), "b": jnp.array([4.0])}
        >>> pg.project(params, {"*": pg.Jointly(pg.sets.L2Sphere(10.0))})
        {'a': Array([6.], dtype=float32), 'b': Array([8.], dtype=float32)}
    """

    set: Set


@jax.tree_util.register_static
@dataclass(frozen=True)
class PerLeaf:
    """A rule that is computed from each matching leaf's shape.

    Args:
        make_set: A function from a leaf's `jax.ShapeDtypeStruct` to its set, or to None for no
            constraint. It does not get the values, so the set cannot move with the parameters.

    Examples:
        >>> unit_rms = pg.PerLeaf(lambda leaf: pg.sets.L2Sphere(leaf.size**0.5))
        >>> pg.project({"a": jnp.array([3.0]), "b": jnp.full(4, 2.0)}, unit_rms)
        {'a': Array([1.], dtype=float32), 'b': Array([1., 1., 1., 1.], dtype=float32)}
    """

    make_set: Callable[[jax.ShapeDtypeStruct], Set | None]

    def __post_init__(self) -> None:
        if not callable(self.make_set):
            raise ValueError(
                f"PerLeaf takes a function from a leaf to a set, got {self.make_set!r}."
            )


type Rule = Set | Jointly | PerLeaf
type Rules = Rule | Mapping[str, Rule | None]
type Constraints = Rules | Callable[[Array], Rules]
"""A set, a mapping from path patterns to sets, or a function of the step that returns either."""


def _check_set(value: Any, role: str) -> None:
    if isinstance(value, PerLeaf):
        return
    if isinstance(value, Jointly):
        value = value.set
    if isinstance(value, type):
        raise ValueError(f"{role} is the class {value.__name__}. Call it: {value.__name__}(...).")
    if not callable(getattr(value, "project", None)):
        raise ValueError(
            f"{role} must be a set (an object with a `project` method), got {value!r}. Constraints "
            'are a set, a flat mapping such as {"dense/kernel": set}, or a function of the step '
            "that returns one of those."
        )


def _is_schedule(constraints: Constraints) -> bool:
    return callable(constraints) and not hasattr(constraints, "project")


def check_constraints(constraints: Any, *, allow_schedule: bool = True) -> None:
    """Validate what does not depend on the parameters."""
    if isinstance(constraints, Mapping):
        for pattern, rule in constraints.items():
            if not isinstance(pattern, str) or "" in pattern.split("/"):
                raise ValueError(f'A pattern is a path such as "dense/kernel", got {pattern!r}.')
            if rule is not None:
                _check_set(rule, f'The rule for "{pattern}"')
    elif not (allow_schedule and _is_schedule(constraints)):
        _check_set(constraints, "The constraint")


def matches_path(pattern: str, path: str) -> bool:
    segments = "[^/]*".join(map(re.escape, pattern.split("*")))
    return re.search(f"/{segments}/", f"/{path}/") is not None


def _match_patterns(rules: Mapping[str, Any], tree: FlatTree) -> dict[str, list[int]]:
    """Return the indices of the leaves for which each pattern has the highest priority."""

    def get_priority(pattern: str) -> tuple[int, bool]:
        return sum("*" not in segment for segment in pattern.split("/")), rules[pattern] is None

    indices: dict[str, list[int]] = {pattern: [] for pattern in sorted(rules)}
    unused = set(rules)
    for index, path in enumerate(tree.names):
        matching = [pattern for pattern in indices if matches_path(pattern, path)]
        unused -= set(matching)
        max_priority = max(map(get_priority, matching), default=None)
        best = [pattern for pattern in matching if get_priority(pattern) == max_priority]
        if len(best) > 1 and rules[best[0]] is not None:
            raise ValueError(
                f'The patterns "{best[0]}" and "{best[1]}" tie for {tree.describe_leaf(index)}. '
                "Add a rule with more literal segments to resolve it."
            )
        if best:
            indices[best[0]].append(index)
    if unused:
        paths = ", ".join(tree.names) or "none, so pass the set itself"
        raise ValueError(f'No parameter matches "{min(unused)}". Paths: {paths}.')
    return indices


def _bind_leaf(rule: Any, tree: FlatTree, index: int) -> list[Group]:
    if isinstance(rule, PerLeaf):
        leaf = tree.leaves[index]
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        rule = rule.make_set(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        if rule is not None:
            _check_set(Jointly(rule), f"The result of PerLeaf for {tree.describe_leaf(index)}")
    return [] if rule is None else bind_set(rule, tree, [index])


def resolve_constraints(constraints: Constraints, tree: FlatTree, step: ArrayLike) -> list[Group]:
    """Return the groups of leaves that the constraints couple at `step`, in tree order."""
    rules: Any = constraints
    if _is_schedule(constraints):
        rules = rules(jnp.asarray(step))
    check_constraints(rules, allow_schedule=False)
    if isinstance(rules, Mapping):
        matches = _match_patterns(rules, tree)
    else:
        rules = {"*": rules if isinstance(rules, Jointly | PerLeaf) else Jointly(rules)}
        matches = {"*": list(range(len(tree.leaves)))}
    groups = []
    for pattern, indices in matches.items():
        if isinstance(rule := rules[pattern], Jointly):
            joint = bind_set(rule.set, tree, indices)
            groups += [replace(group, pattern=pattern) for group in joint]
        else:
            groups += [group for index in indices for group in _bind_leaf(rule, tree, index)]
    return sorted(groups, key=lambda group: group.indices)


def project(params: PyTree, constraints: Constraints, *, step: ArrayLike = 0) -> PyTree:
    """Return the feasible parameters nearest to `params`: `argmin ||z - params||` over the sets.

    Use it for initial values, for averaged copies and for evaluation. Of a penalty, only its box
    applies.

    Args:
        params: Any pytree of arrays.
        constraints: A set for the whole tree as one vector, a mapping from path patterns to
            sets, or a function of the step that returns either.
        step: The step at which to evaluate constraints that change.

    Returns:
        A pytree with the structure, shapes and dtypes of `params`.

    Raises:
        ValueError: If a pattern matches no leaf, two patterns tie, or a set does not fit its leaf.

    Examples:
        >>> params = {"w": jnp.array([2.0, -1.0]), "b": jnp.array([-1.0])}
        >>> pg.project(params, {"w": pg.sets.Box(0, 1)})
        {'b': Array([-1.], dtype=float32), 'w': Array([1., 0.], dtype=float32)}
    """
    tree = FlatTree.from_tree(params)
    return project_groups(tree, resolve_constraints(constraints, tree, step))


def violation(params: PyTree, constraints: Constraints, *, step: ArrayLike | None = None) -> Array:
    """Return the largest violation of any constraint.

    Args:
        params: Any pytree of arrays.
        constraints: As in `project`.
        step: The step at which to evaluate constraints that change. They require it.

    Returns:
        A scalar: 0 if `params` is feasible, and NaN if a constrained leaf has a NaN.

    Raises:
        ValueError: As `project` does, or if `constraints` is a function and `step` is None.

    Examples:
        >>> pg.violation(jnp.array([3.0, 4.0]), pg.sets.L2Ball(1.0))
        Array(4., dtype=float32)
    """
    return compute_max_violation(_resolve_at_step(params, constraints, step, "violation"))


def evaluate_penalties(
    params: PyTree, constraints: Constraints, *, step: ArrayLike | None = None
) -> Array:
    """Return the sum of the penalties among the rules, which `constrain` adds to the loss.

    Args:
        params: Any pytree of arrays.
        constraints: As in `project`. A set counts as 0.
        step: As in `violation`.

    Returns:
        A scalar, as float32 or wider.

    Raises:
        ValueError: As `violation` does.

    Examples:
        >>> params = {"w": jnp.array([3.0, -4.0]), "b": jnp.array([-1.0])}
        >>> pg.evaluate_penalties(params, {"w": pg.penalties.L1(0.5), "b": pg.sets.NonNegative()})
        Array(3.5, dtype=float32)
    """
    return sum_penalties(_resolve_at_step(params, constraints, step, "evaluate_penalties"))


def _resolve_at_step(
    params: PyTree, constraints: Constraints, step: ArrayLike | None, caller: str
) -> list[Group]:
    if step is None and _is_schedule(constraints):
        raise ValueError(f"constraints is a function of the step, so {caller} needs step=.")
    return resolve_constraints(constraints, FlatTree.from_tree(params), 0 if step is None else step)
