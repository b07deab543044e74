"""Float64 arithmetic inside a function whose caller has `jax_enable_x64` off.

`jax.enable_x64()` alone is not enough: `vmap` and lowering trace the function's operations again,
after the context has ended. A primitive hides them, and allows float64 in each of its rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

_EXPLICIT_DTYPES = "jax_explicit_x64_dtypes"


def call_with_float64[T](fn: Callable[..., T], *args: Any) -> T:
    """Return `fn(*args)`, in which float64 is available. The result has no derivative.

    `fn` must close over no tracer, and must return only dtypes that its caller can hold.
    """
    leaves = jax.tree.leaves(args := lax.stop_gradient(args))
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):  # Indices have both widths.
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), _primitive.bind(*leaves, program=program))


def _evaluate(*args: Array, program: ClosedJaxpr) -> Sequence[Array]:
    with jax.enable_x64():
        return jaxpr_as_fun(program)(*args)


def _lower(context: Any, *args: Any, program: ClosedJaxpr) -> Any:
    # `enable_x64` would also widen the integers that `jax.export` passes to every function.
    mode = getattr(jax.config, _EXPLICIT_DTYPES)
    jax.config.update(_EXPLICIT_DTYPES, "allow")
    try:
        return mlir.lower_fun(jaxpr_as_fun(program), multiple_results=True)(context, *args)
    finally:
        jax.config.update(_EXPLICIT_DTYPES, mode)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, program: ClosedJaxpr) -> tuple:
    results = call_with_float64(jax.vmap(jaxpr_as_fun(program), tuple(axes)), *args)
    return results, [0] * len(results)


_primitive = Primitive("call_with_float64")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *args, program: program.out_avals)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
