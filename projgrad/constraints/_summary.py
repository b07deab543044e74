"""A table of the constraints on a parameter tree."""

from jax.typing import ArrayLike

from projgrad._core.pytrees import FlatTree, PyTree
from projgrad.constraints._rules import Constraints, resolve_constraints
from projgrad.sets._binding import compute_max_violation

_HEADER = "Path", "Shape", "Set", "Vectors", "Length", "Violation"


def summarize_constraints(params: PyTree, constraints: Constraints, *, step: ArrayLike = 0) -> str:
    """Return a table that shows which set applies to which leaf, and along which axes.

    Args:
        params: A pytree of concrete arrays.
        constraints: As in `project`.
        step: The step at which to evaluate constraints that change.

    Returns:
        A line for each leaf, with its path, shape and set, the number of constrained vectors, the
        length of each, and the violation. The leaves of a joint constraint share the last three.

    Raises:
        ValueError: If a rule is invalid, or does not fit its leaf.

    Examples:
        >>> params = {"bias": jnp.zeros(3), "kernel": jnp.ones((4, 3))}
        >>> print(pg.summarize_constraints(params, {"kernel": pg.sets.L2Sphere(per=-1)}))
        Path    Shape   Set                           Vectors  Length  Violation
        bias    (3,)    none
        kernel  (4, 3)  L2Sphere(radius=1.0, per=-1)  3        4       1
    """
    tree = FlatTree.from_tree(params)
    shapes = [getattr(leaf, "shape", ()) for leaf in tree.leaves]
    rows = [
        [name or "*", str(s), "none", "", "", ""]
        for name, s in zip(tree.names, shapes, strict=True)
    ]
    for group in resolve_constraints(constraints, tree, step):
        length = 1 if group.set.is_separable else group.vector_length
        count = sum(x.size for x in group.arrays) // length
        name = repr(group.rule) if len(group.indices) == 1 else f"Jointly({group.rule!r})"
        violation = float(compute_max_violation([group]))
        for index, x in zip(group.indices, group.arrays, strict=True):
            rows[index][1:] = str(x.shape), name, str(count), str(length), f"{violation:.3g}"
    widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in [_HEADER, *rows])
    return "\n".join(line.rstrip() for line in lines)
