"""Reusing a compiled program between eager calls whose callbacks are new closures.

`jax.jit` identifies a function by identity, so it compiles again for `lambda s: policy(params, s)`
each time. Here a callback is identified by its jaxpr, and the values in its closure are arguments.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from projgrad._core.validation import is_concrete

_get_jitted = functools.cache(jax.jit)  # JAX keeps an entry for each wrapper that it has called.


def _compute_key(value: Any, order: int) -> Hashable:
    """Return a key that is equal only for jaxprs that agree up to derivatives of this `order`."""
    if not isinstance(value, Jaxpr):
        return tuple(_compute_key(x, order) for x in value) if type(value) is tuple else value
    variables = [*value.constvars, *value.invars, *(v for eqn in value.eqns for v in eqn.outvars)]
    indices = {variable: index for index, variable in enumerate(variables)}

    def encode_atom(atom: Any) -> Hashable:
        return atom.aval, np.array(atom.val).tobytes() if type(atom) is Literal else indices[atom]

    def encode_equation(eqn: JaxprEqn) -> Hashable:
        # A custom derivative rule is a new object in each trace.
        params = _compute_key(tuple(eqn.params.items()), order)
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") and order == 0:
            params = _compute_key(eqn.params["call_jaxpr"], order)
        elif hasattr(eqn.params.get("_prim"), "solve_jaxpr") and order == 0:  # `lax.custom_root`
            params = _compute_key(eqn.params["_prim"].solve_jaxpr, order)
        elif eqn.primitive.name == "custom_vmap_call":
            params = _compute_key((eqn.params["call"], eqn.params["rule"].rule), order)
        elif eqn.primitive.name == "custom_jvp_call":
            is_zero = [False] * (len(eqn.invars) - eqn.params["num_consts"])
            rule, constants, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*is_zero)
            params = _compute_key((eqn.params["call_jaxpr"], rule, *map(id, constants)), order - 1)
        return eqn.primitive, eqn.ctx, params, *map(encode_atom, eqn.invars)

    atoms = tuple(map(encode_atom, [*variables, *value.outvars]))
    return atoms, tuple(map(encode_equation, value.eqns)), *map(id, value.consts)


def _extract_constants(jaxpr: Jaxpr) -> tuple[list, Jaxpr]:
    """Return the arrays and floats that `jaxpr` closes over, and a jaxpr that takes them first."""
    constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def replace_float(atom: Any) -> Any:
        aval = atom.aval
        if type(atom) is Literal and jax.dtypes.issubdtype(aval.dtype, np.floating):
            constants[variable := Var(aval)] = np.asarray(atom.val, aval.dtype)
            return variable
        return atom

    eqns = [eqn.replace(invars=list(map(replace_float, eqn.invars))) for eqn in jaxpr.eqns]
    inputs = [*constants, *jaxpr.invars]
    return list(constants.values()), jaxpr.replace(constvars=[], invars=inputs, eqns=eqns)


@dataclass(frozen=True)
class _TracedFunction:
    key: Hashable
    output_structure: Any
    jaxpr: Jaxpr = field(compare=False)

    def __call__(self, *args: Any) -> Any:
        return self.output_structure.unflatten(jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(args)))


def call_with_cache(
    fn: Callable[..., Any], callbacks: Sequence[tuple], *args: Any, order: int = 0, **static: Any
) -> Any:
    """Return `fn(*functions, *args, **static)`, compiled once for all equivalent eager calls.

    Args:
        fn: A module-level function.
        callbacks: A tuple `(function, *example_arguments)` for each function. It may be None.
        args: Pytrees of arrays.
        order: The highest derivative of `fn` for which custom derivative rules are compared.
        static: Hashable keyword arguments.
    """

    def hoist_constants(function: Any, *examples: Any) -> Any:
        jaxpr, outputs = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
        constants, jaxpr = _extract_constants(jaxpr)
        traced = _TracedFunction(_compute_key(jaxpr, order), jax.tree.structure(outputs), jaxpr)
        return jax.tree_util.Partial(traced, constants)

    # An operation with no input returns a tracer only inside a function that is being staged.
    if jax.config.jax_disable_jit or not is_concrete(jax.lax.iota(np.int32, 0)):
        return fn(*(callback[0] for callback in callbacks), *args, **static)
    functions = (callback[0] and hoist_constants(*callback) for callback in callbacks)
    return _get_jitted(fn, static_argnames=tuple(static))(*functions, *args, **static)
