"""Constraints on values that a model computes, enforced by Lagrange multipliers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.dataclass import PyTreeDataclass, dynamic_field
from projgrad._core.dtypes import get_working_dtype, is_complex
from projgrad._core.validation import is_concrete
from projgrad.constraints import _dual_controller
from projgrad.constraints._dual_controller import ControllerState
from projgrad.sets._fields import NumericField, align_per_entry

_BOUND_FIELDS = "upper_bounds", "lower_bounds", "targets"


class LagrangianState(NamedTuple):
    """The state of a `Lagrangian`. Each field maps a name to arrays in the shape of its value.

    Attributes:
        multipliers: How much the loss would fall if the bound were relaxed by one unit. For a
            target or a pair of bounds it is signed: positive if it pushes the value down.
        violations: How far `mean_values` is beyond its bound, or from its target.
        mean_values: The running mean of each value, over about 20 steps.
        controllers: The adaptive gain of each multiplier, and its statistics.
    """

    multipliers: dict[str, Array]
    violations: dict[str, Array]
    mean_values: dict[str, Array]
    controllers: dict[str, ControllerState]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lagrangian(PyTreeDataclass):
    """Bounds on values that a model computes, such as a false-positive rate.

    Add `compute_penalty` to the loss, and call `update` after each step. The multipliers follow a
    PI controller whose gain adapts to the scale and the noise of each value, so there is no dual
    learning rate. A bound holds on average over minibatches, and only as training converges.

    Args:
        upper_bounds: A mapping from names to numbers, or to arrays that broadcast to the values.
            They may be traced, and may change between steps. An infinite entry is no bound.
        lower_bounds: Likewise. A name may have both bounds.
        targets: Likewise, for values that must equal them.
        max_penalty: The limit of each entry's penalty, in the units of the loss. It keeps the
            parameters finite if a bound cannot be met, and must be well above the loss.

    Raises:
        ValueError: If there is no bound, concrete bounds cross, or a target also has a bound.

    Examples:
        >>> lagrangian = pg.Lagrangian(upper_bounds={"total": 1.0})
        >>> def loss_fn(x, dual_state):
        ...     values = {"total": x.sum()}
        ...     penalty = lagrangian.compute_penalty(dual_state, values)
        ...     return ((x - jnp.array([2.0, 1.0])) ** 2).sum() / 2 + penalty, values
        >>> def step(carry, _):
        ...     x, dual_state = carry
        ...     gradient, values = jax.grad(loss_fn, has_aux=True)(x, dual_state)
        ...     return (x - 0.1 * gradient, lagrangian.update(dual_state, values)), None
        >>> carry = jnp.ones(2), lagrangian.init({"total": 0.0})
        >>> (x, dual_state), _ = jax.lax.scan(step, carry, length=1000)
        >>> print(abs(x).round(3), dual_state.multipliers["total"].round(3))
        [1. 0.] 1.0

    References:
        Sohrabi, Ramirez, Zhang, Lacoste-Julien and Gallego-Posada, On PI controllers for updating
        Lagrange multipliers in constrained optimization, 2024.
    """

    upper_bounds: Any = dynamic_field(None)
    lower_bounds: Any = dynamic_field(None)
    targets: Any = dynamic_field(None)
    max_penalty: float = 1e5

    def __post_init__(self) -> None:
        for field in _BOUND_FIELDS:
            bounds = {} if getattr(self, field) is None else getattr(self, field)
            if not isinstance(bounds, Mapping) or not all(isinstance(k, str) for k in bounds):
                raise ValueError(
                    f'{field} must be a mapping such as {{"rate": 0.1}}, got {bounds!r}.'
                )
            read = NumericField(is_per_entry=False, finite=field == "targets").read
            self._set_field(field, {k: read(v, f'{field}["{k}"]') for k, v in bounds.items()})
        if not self._get_names():
            raise ValueError("Lagrangian needs upper_bounds, lower_bounds or targets.")
        if not 0 < self.max_penalty < 1e30:
            raise ValueError(f"max_penalty must be between 0 and 1e30, got {self.max_penalty}.")
        for name in self._get_names():
            if name in self.targets and name in self.upper_bounds | self.lower_bounds:
                raise ValueError(f'"{name}" has both a target and a bound.')
            lower, upper = self.lower_bounds.get(name, -np.inf), self.upper_bounds.get(name, np.inf)
            if is_concrete((lower, upper)):
                lower, upper = np.asarray(lower), np.asarray(upper)
                if np.any((lower > upper) | (lower == np.inf) | (upper == -np.inf)):
                    raise ValueError(f'No value of "{name}" is between {lower} and {upper}.')

    def _get_names(self) -> list[str]:
        return sorted(self.upper_bounds | self.lower_bounds | self.targets)

    def _read_values(self, values: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(values, Mapping):
            raise ValueError(f"values must be a mapping from names to arrays, got {values!r}.")
        arrays = {}
        for name in self._get_names():
            if name not in values:
                raise ValueError(f'"{name}" has a bound, but values has only {list(values)}.')
            value = values[name]
            arrays[name] = value if isinstance(value, jax.ShapeDtypeStruct) else jnp.asarray(value)
            if is_complex(arrays[name].dtype):
                raise ValueError(f'The value of "{name}" must be real, got {arrays[name].dtype}.')
        return arrays  # type: ignore[return-value]

    def _align_bounds(self, name: str, value: Array) -> tuple[Array, Array]:
        def align(bounds: Mapping[str, Any], default: float) -> Array:
            bound = jnp.asarray(self.targets.get(name, bounds.get(name, default)), value.dtype)
            return align_per_entry(bound, value, "The bound", f'the value of "{name}"')

        return align(self.lower_bounds, -np.inf), align(self.upper_bounds, np.inf)

    def _get_operands(self, state: LagrangianState, name: str, value: Array) -> tuple:
        """Return the controller's arguments. A lone lower bound is an upper bound on `-value`."""
        if not isinstance(state, LagrangianState) or sorted(state.multipliers) != self._get_names():
            raise ValueError(f"state must come from Lagrangian.init, for {self._get_names()}.")
        multiplier = state.multipliers[name]
        if value.shape != multiplier.shape:
            raise ValueError(
                f'"{name}" has shape {value.shape} in values, but had {multiplier.shape} in init.'
            )
        value = value.astype(multiplier.dtype)
        lower, upper = self._align_bounds(name, value)
        if name in self.lower_bounds and name not in self.upper_bounds:
            value, lower, upper = -value, -upper, -lower
        return multiplier, state.controllers[name], value, lower, upper, self.max_penalty

    def init(self, values: Mapping[str, ArrayLike | jax.ShapeDtypeStruct]) -> LagrangianState:
        """Return a state with zero multipliers.

        Args:
            values: An example of each bounded value. Only its shape, dtype and sharding are read.

        Returns:
            The state, as float32 or wider.

        Raises:
            ValueError: If a bounded name is missing, or a bound does not broadcast to its value.
        """
        zeros = {}
        for name, value in self._read_values(values).items():
            is_float = jnp.issubdtype(value.dtype, jnp.floating)
            zeros[name] = jnp.zeros_like(value, get_working_dtype([value.dtype] * is_float))
            self._align_bounds(name, zeros[name])
        controllers = {name: _dual_controller.init_controller(z) for name, z in zeros.items()}
        # Each field has its own buffers, so that the state can be donated.
        copies = (jax.tree.map(jnp.copy, zeros) for _ in range(2))
        return LagrangianState(zeros, next(copies), next(copies), controllers)

    def compute_penalty(self, state: LagrangianState, values: Mapping[str, ArrayLike]) -> Array:
        """Return the term to add to the loss. It is 0 for a bound that does not bind.

        Args:
            state: From `init` or `update`.
            values: The differentiable value of each bounded name. Other names are ignored.

        Returns:
            A scalar, as float32 or wider.

        Raises:
            ValueError: If a bounded name is missing, or its shape differs from that in `init`.
        """
        terms = [
            _dual_controller.compute_penalty(*self._get_operands(state, name, value))
            for name, value in self._read_values(values).items()
        ]
        dtype = get_working_dtype(term.dtype for term in terms)
        return sum((term.astype(dtype) for term in terms), jnp.zeros((), dtype))

    def update(self, state: LagrangianState, values: Mapping[str, ArrayLike]) -> LagrangianState:
        """Return the state after one step. An entry whose value is not finite is skipped.

        Args:
            state: From `init` or `update`.
            values: As in `compute_penalty`. They need no derivative.

        Returns:
            The next state.

        Raises:
            ValueError: As `compute_penalty` does.
        """
        new = LagrangianState({}, {}, {}, {})
        for name, value in lax.stop_gradient(self._read_values(values)).items():
            operands = self._get_operands(state, name, value)
            new.multipliers[name], new.controllers[name] = _dual_controller.update_controller(
                *operands
            )
            mean = state.mean_values[name]
            value = value.astype(mean.dtype)
            mean += jnp.where(jnp.isfinite(value), state.controllers[name].rate * (value - mean), 0)
            new.mean_values[name] = mean
            new.violations[name] = abs(mean - jnp.clip(mean, *self._align_bounds(name, mean)))
        return new
