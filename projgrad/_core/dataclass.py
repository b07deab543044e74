"""The base class of sets, oracles and noise: frozen dataclasses that are pytrees."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from projgrad._core.validation import is_concrete


def dynamic_field(
    default: Any = dataclasses.MISSING,
    export: Callable[[Any], Any] = lambda value: value,
    *,
    hidden: bool = False,
    **metadata: Any,
) -> Any:
    """Declare a field that may be traced. `export` converts it to a pytree child.

    A `hidden` field is neither an argument nor in the repr.
    """
    metadata["export"] = export
    return dataclasses.field(default=default, init=not hidden, repr=not hidden, metadata=metadata)


def _format_field(value: Any) -> str:
    """Format a field for a repr: up to 4 numbers by value, and larger arrays by type."""
    if isinstance(value, np.ndarray | jax.Array):
        if value.size <= 4 and is_concrete(value):
            return " ".join(np.array2string(np.asarray(value), separator=", ").split())
        return f"{value.dtype}{list(value.shape)}"
    if callable(value) and not isinstance(value, PyTreeDataclass):
        return getattr(value, "__name__", type(value).__name__)
    leaves = jax.tree.leaves(value)
    if isinstance(value, PyTreeDataclass) or not any(map(np.ndim, leaves)):
        return str(value)
    return f"<a tree of {len(leaves)}>"


@dataclass(frozen=True, eq=False)
class PyTreeDataclass:
    """A pytree whose `dynamic_field`s are its children and whose other fields are static.

    Unlike with `register_dataclass`, unflattening skips `__post_init__`: JAX unflattens with
    placeholders, which no check of the arguments would accept.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __repr__(self) -> str:
        fields = sorted(dataclasses.fields(self), key=lambda f: f.kw_only is True)
        values = ((f.name, getattr(self, f.name)) for f in fields if f.repr)
        arguments = ", ".join(
            f"{name}={_format_field(value)}" for name, value in values if value is not None
        )
        return f"{type(self).__name__}({arguments})"

    def _set_field(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def _replace(self, **fields: Any) -> Self:
        """Return a copy with the given `fields`, without validating them."""
        result = copy.copy(self)
        vars(result).update(fields)
        return result

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, Any], ...]]:
        children, static = [], []
        for f in dataclasses.fields(self):
            value = getattr(self, f.name)
            if "export" in f.metadata:
                children.append((jax.tree_util.GetAttrKey(f.name), f.metadata["export"](value)))
            else:
                static.append((f.name, value))
        return children, tuple(static)

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        names = [f.name for f in dataclasses.fields(cls) if "export" in f.metadata]
        self = object.__new__(cls)
        vars(self).update(static, **dict(zip(names, children, strict=True)))
        return self
