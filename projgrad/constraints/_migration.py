"""Converting optimizer state from format 1, from other rules or from a bare optimizer."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from projgrad._core.pytrees import PyTree, flatten_with_names
from projgrad.constraints._rules import matches_path
from projgrad.constraints._state import ConstrainState, ProjectOntoState, Statistics

type Leaves = dict[str, Any]
"""Arrays by their paths. A live state and its nested dictionary have the same paths."""

_OWN_FIELDS = {"step", "groups", "diagnostics", "multipliers", "sizes"}
_FIELD_SETS = [{"step"}, {"step", "multipliers", "sizes", "inner_state"}]
_FIELD_SETS += [set(ProjectOntoState._fields), set(ConstrainState._fields)]
"""The fields of both transformations' states, in formats 1 and 2."""


def _get_fields(node: Any) -> Mapping[str, Any]:
    return node._asdict() if hasattr(node, "_asdict") else node if isinstance(node, Mapping) else {}


def _sort_naturally(paths: Any) -> list[str]:
    return sorted(
        paths, key=lambda path: [s.zfill(12) if s.isdigit() else s for s in path.split("/")]
    )


def _strip_wrapper(path: str) -> str:
    """Drop trailing `value` segments, which Flax's dictionaries keep for a parameter's wrapper."""
    return re.sub("(/value)+$", "", path)


def _flatten(tree: PyTree, prefix: str = "") -> Leaves:
    names, leaves, _ = flatten_with_names(tree)
    paths = (_strip_wrapper(f"{prefix}/{name}".strip("/")) for name in names)
    return dict(zip(paths, leaves, strict=True))


def _split_state(tree: PyTree, prefix: str = "") -> tuple[Leaves, dict[str, Mapping[str, Any]]]:
    """Return the leaves of other transformations, and the fields of each constraint's state."""

    def is_own(node: Any) -> bool:
        return set(_get_fields(node)) in _FIELD_SETS

    others: Leaves = {}
    states: dict[str, Mapping[str, Any]] = {}
    for name, node in zip(*flatten_with_names(tree, is_own)[:2], strict=True):
        path = f"{prefix}/{name}".strip("/")
        if is_own(node):
            states[path] = fields = _get_fields(node)
            inner = _split_state(fields.get("inner_state"), f"{path}/inner_state")
            others, states = others | inner[0], states | inner[1]
        else:
            others |= _flatten(node, path)
    return others, {path: states[path] for path in _sort_naturally(states)}


def _match_other_leaves(old: Leaves, new: Leaves) -> Leaves:
    """Pair leaves in order, among those whose paths differ only by their nesting in chains."""
    pairs: dict[tuple, tuple[list, list]] = defaultdict(lambda: ([], []))
    for side, leaves in enumerate((old, new)):
        for path in _sort_naturally(leaves):
            fields = tuple(s for s in path.split("/") if not s.isdigit() and s != "inner_state")
            pairs[fields][side].append(path)
    matched: Leaves = {}
    for old_paths, new_paths in pairs.values():
        old_shapes = [np.shape(old[path]) for path in old_paths]
        new_shapes = [np.shape(new[path]) for path in new_paths]
        if old_shapes != new_shapes:
            raise ValueError(
                f'old_state has arrays of shapes {old_shapes} for "{(old_paths + new_paths)[0]}", '
                f"but tx needs {new_shapes}. migrate_state changes only the constraints: the "
                "optimizer and the parameters must be the same."
            )
        matched |= {
            target: old[source] for source, target in zip(old_paths, new_paths, strict=True)
        }
    return matched


def _convert_format_1(old: Mapping[str, Any], new: Mapping[str, Any]) -> Leaves:
    """Return the statistics that describe the full-size multipliers of format 1."""
    multipliers = _flatten(old["multipliers"])
    leaves: Leaves = {}
    for key, state in new["groups"].items():
        if not isinstance(state.statistics, Statistics):
            continue
        shape = state.statistics.normal_gradient.shape
        paths = (
            [name]
            if (name := _strip_wrapper(key)) in multipliers
            else [p for p in multipliers if matches_path(key, p)]
        )
        squares = [abs(np.asarray(multipliers[path])).astype(float) ** 2 for path in paths]
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1) if shape else None
        norm = np.sqrt(sum(square.sum(axes).reshape(shape) for square in squares))
        leaves |= {
            f"groups/{key}/statistics/{name}": norm for name in ("multiplier", "normal_gradient")
        }
    return leaves


def _convert_state(old: Mapping[str, Any], new: Mapping[str, Any]) -> Leaves:
    """Return the leaves of one transformation's state that carry over."""
    leaves = _flatten({field: old[field] for field in _OWN_FIELDS & set(old) - {"diagnostics"}})
    if "sizes" in old:
        return leaves | _convert_format_1(old, new)
    old_keys, new_keys = sorted(old.get("groups") or ()), sorted(new["groups"])
    if old_keys and new_keys:
        rows = [old_keys.index(key) if key in old_keys else len(old_keys) for key in new_keys]
        fields = _flatten(old["diagnostics"], "diagnostics")
        leaves |= {path: np.pad(np.asarray(field), (0, 1))[rows] for path, field in fields.items()}
    return leaves


def migrate_state(old_state: PyTree, tx: optax.GradientTransformation, params: PyTree) -> Any:
    """Return a state for `tx` that continues from `old_state`.

    The inner optimizer's state and the step carry over unchanged. So does the state of each
    constraint whose path and shapes still match. The others start from zero, and their multipliers
    are learned again in a few tens of steps.

    Args:
        old_state: A live optimizer state, or the nested dictionary that Flax or Orbax restores
            without a target. It may have format 1, have other rules, or be the state of the bare
            optimizer, whose `count` then gives the step.
        tx: The transformation that will use the state.
        params: The parameters.

    Returns:
        A state with the structure, dtypes and shardings of `tx.init(params)`.

    Raises:
        ValueError: If `old_state` and `tx` differ in anything but their constraints.

    Examples:
        >>> adam, params = optax.adam(0.1), {"w": jnp.ones(2)}
        >>> _, old_state = adam.update(params, adam.init(params))
        >>> state = pg.migrate_state(old_state, pg.constrain(adam, pg.sets.L2Ball()), params)
        >>> print(state.step, state.inner_state[0].count)
        1 1
    """
    template = tx.init(params)
    (old_others, old_states), (new_others, new_states) = map(_split_state, (old_state, template))
    leaves = _match_other_leaves(old_others, new_others)
    steps = [fields["step"] for fields in old_states.values()]
    steps += [leaf for path, leaf in leaves.items() if path.split("/")[-1] == "count"]
    for path, new in new_states.items():
        # Prefer a state of the same transformation.
        is_constrain = "multipliers" in new
        candidates = sorted(
            old_states, key=lambda p: ("multipliers" in old_states[p]) != is_constrain
        )
        own = _convert_state(old_states.pop(candidates[0]), new) if candidates else {}
        own.setdefault("step", steps[0] if steps else 0)
        leaves |= {f"{path}/{name}".strip("/"): leaf for name, leaf in own.items()}

    def restore(path: str, initial: Any) -> Any:
        if path not in leaves or np.shape(leaves[path]) != np.shape(initial):
            return initial
        value = jnp.asarray(leaves[path]).astype(jnp.asarray(initial).dtype)
        return (
            jax.device_put(value, initial.sharding)
            if getattr(initial, "committed", False)
            else value
        )

    restored = [restore(*item) for item in _flatten(template).items()]
    return jax.tree.unflatten(jax.tree.structure(template), restored)
