"""Exact projections onto particular intersections, whose members are bound to one input."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.rounding import clip
from projgrad._core.validation import is_concrete
from projgrad._kernels.ball_section import project_l1_box, project_l2_section
from projgrad._kernels.box_section import project_section
from projgrad._kernels.polyhedron import project_polyhedron
from projgrad._kernels.solution import Limits, Solution
from projgrad._kernels.sparse import keep_largest
from projgrad._kernels.vectors import Vectors
from projgrad.sets._balls import L1Ball, L2Ball
from projgrad.sets._base import SupportsSection
from projgrad.sets._boxes import Box, IntervalSet, NonNegative
from projgrad.sets._cones import Monotone
from projgrad.sets._iterative import IterativeSet
from projgrad.sets._linear import Affine, Halfspace, Hyperplane
from projgrad.sets._matrices import LowRank
from projgrad.sets._polytopes import Polyhedron
from projgrad.sets._sparse import NMSparse, Sparse
from projgrad.sets._spheres import L2Shell, L2Sphere

_MAX_POLYHEDRON_LENGTH, _MAX_POLYHEDRON_SIZE = 512, 2**24
"""The longest vectors, and the most coefficients, for which linear sets become one matrix."""

type Projector = Callable[[Vectors], Vectors]


class Member(NamedTuple):
    """A bound set, and the axes of its vectors."""

    set: Any
    axes: tuple[int, ...] | None

    def project(self, x: Vectors) -> Vectors:
        return x.replace_leaves(
            self.set.project_vectors(Vectors.from_arrays(x.leaves, self.axes)).leaves
        )

    def is_within(self, other: Member, ndim: int) -> bool:
        """Return whether each of this member's constraints lies in one vector of `other`."""
        axes = (self.set.axis % ndim,) if isinstance(self.set, NMSparse) else self.axes
        if self.set.is_separable or other.axes is None:
            return True
        return set(range(ndim) if axes is None else axes) <= set(other.axes)


def split_boxes(members: Sequence[Member]) -> tuple[list[Member], list[Member]]:
    boxes = [member for member in members if isinstance(member.set, IntervalSet)]
    return boxes, [member for member in members if not isinstance(member.set, IntervalSet)]


def merge_bounds(members: Sequence[Member], x: Vectors) -> tuple[Vectors, Vectors]:
    """Return the common bounds of the boxes in `members`. They broadcast to the leaves of `x`."""
    lower, upper = (
        x.map(lambda v, bound: jnp.full((1,) * v.ndim, bound, x.dtype), bound)
        for bound in (-np.inf, np.inf)
    )
    for box in split_boxes(members)[0]:
        low, high = box.set.get_rounding_bounds(x)
        lower, upper = lower.map(jnp.maximum, low), upper.map(jnp.minimum, high)
    return lower, upper


def get_center(ball: Any) -> Any:
    return 0.0 if getattr(ball, "center", None) is None else ball.center


def _project_boxes(boxes: Sequence[Member], x: Vectors) -> Vectors:
    return x.map(clip, *merge_bounds(boxes, x))


def _project_box_pair(boxes: Sequence[Member], member: Member, x: Vectors) -> Vectors:
    (lower, upper), other, y = merge_bounds(boxes, x), member.set, replace(x, axes=member.axes)
    if isinstance(other, L1Ball):
        z = project_l1_box(y, get_center(other), jnp.asarray(other.radius), lower, upper)
    else:
        is_halfspace = isinstance(other, Halfspace)
        section = Hyperplane.get_section(other) if is_halfspace else other.get_section()
        lower, upper = lower.map(jnp.maximum, section.lower), upper.map(jnp.minimum, section.upper)
        section = section._replace(lower=lower, upper=upper)
        z = project_section(y, section, slack=0.0 if is_halfspace else None)
    return x.replace_leaves(z.leaves)


def _project_ball_pair(ball: Member, project: Projector, x: Vectors) -> Vectors:
    y, radius = replace(x, axes=ball.axes), jnp.asarray(ball.set.radius)
    return x.replace_leaves(project_l2_section(y, get_center(ball.set), radius, project).leaves)


def _find_direct_projection(members: Sequence[Member]) -> Projector | None:
    boxes, others = split_boxes(members)
    if not others:
        return functools.partial(_project_boxes, boxes)
    if len(members) == 1:
        return None if isinstance(others[0].set, IterativeSet) else others[0].project
    if len(others) == 1 and isinstance(others[0].set, L1Ball | Halfspace | SupportsSection):
        return functools.partial(_project_box_pair, boxes, others[0])
    return None


def find_convex_projection(members: Sequence[Member], ndim: int) -> Projector | None:
    """Return the projection if it has a closed form, or needs only searches for scalars."""
    if project := _find_direct_projection(members):
        return project
    for i, ball in enumerate(members):
        rest = [*members[:i], *members[i + 1 :]]
        is_outer = isinstance(ball.set, L2Ball) and all(m.is_within(ball, ndim) for m in rest)
        if is_outer and (project := _find_direct_projection(rest)):
            return functools.partial(_project_ball_pair, ball, project)
    return None


def is_radial(value: Any) -> bool:
    is_centered_ball = isinstance(value, L2Ball) and value.center is None
    return is_centered_ball or isinstance(value, L2Sphere | L2Shell)


def _is_orthant(value: Any) -> bool:
    if not isinstance(value, Box) or not is_concrete(value):
        return isinstance(value, NonNegative)
    lower, upper = jax.tree.leaves(value.lower), jax.tree.leaves(value.upper)
    return not any(map(np.any, lower)) and all(np.all(np.isposinf(part)) for part in upper)


def has_nonconvex_projection(sets: Sequence[Any]) -> bool:
    """Return whether `project_nonconvex` takes these sets, before they are bound."""
    radial = [s for s in sets if is_radial(s)]
    boxes = [s for s in sets if isinstance(s, IntervalSet)]
    cones = [s for s in sets if isinstance(s, Sparse | NMSparse | LowRank)]
    if len(radial) > 1 or len(cones) > 1 or len(radial + boxes + cones) < len(sets):
        return False
    if boxes and cones and isinstance(cones[0], LowRank):
        return False
    return not radial or all(map(_is_orthant, boxes))


def _project_sparse_box(boxes: Sequence[Member], cone: Member | None, x: Vectors) -> Vectors:
    if not boxes:
        return cone.project(x) if cone else x
    lower, upper = merge_bounds(boxes, x)
    clipped = x.map(clip, lower, upper)
    if cone is None:
        return clipped
    # Keeping an entry saves a squared distance of `clipped * (2 * x - clipped)`.
    is_required = lower.map(lambda low, high: (low > 0) | (high < 0), upper)
    savings = clipped.map(lambda z, v: abs(z) ** 0.5 * abs(v - z / 2) ** 0.5, x)
    savings = savings.map(lambda v, r: jnp.where(r, jnp.finfo(v.dtype).max, v), is_required)
    kept = cone.project(lax.stop_gradient(savings))
    z = clipped.where(kept.map(jnp.not_equal, 0), 0)
    is_valid = kept.map(lambda v, r: ~jnp.isnan(v) & ~(r & (v == 0)), is_required)
    return z.where(is_valid, jnp.nan)


def project_nonconvex(members: Sequence[Member], x: Vectors) -> Vectors:
    """Project onto a cone or a sparse box, and then scale. NaN marks an empty set."""
    boxes, others = split_boxes(members)
    radial = next((m for m in others if is_radial(m.set)), None)
    cone = next((m for m in others if m is not radial), None)
    z = _project_sparse_box(boxes, cone, x)
    if radial is None or isinstance(radial.set, L2Ball):
        return radial.project(z) if radial else z
    # If the cone's nearest point is 0, the sphere's lies on the axis of the largest entry of `x`.
    y, ones = replace(lax.stop_gradient(x), axes=radial.axes), x.map(jnp.ones_like)
    is_zero = y.replace_leaves(z.leaves).max_abs() == 0
    is_largest = y.map(
        lambda v, maximum: (v.real == maximum).astype(x.dtype), y.map(jnp.real).max()
    )
    axis = (
        keep_largest(y.replace_leaves(ones.leaves), is_largest, 1) * jnp.finfo(x.dtype).tiny ** 0.5
    )
    axis = y.replace_leaves((cone.project(axis) if cone else axis).leaves)
    axis = axis.where(axis.max_abs() > 0, jnp.nan)
    return radial.project(x.replace_leaves(axis.where(is_zero, z).leaves))


def _count_rows(value: Any, length: int) -> int | None:
    if isinstance(value, Halfspace | SupportsSection):
        return 1
    if isinstance(value, Polyhedron):
        return value.row_count
    if isinstance(value, Affine):
        return len(value.A)
    return length - 1 if isinstance(value, Monotone) else None


def _has_bounds(members: Sequence[Member]) -> bool:
    sets = [member.set for member in members if not isinstance(member.set, Hyperplane)]
    return any(isinstance(s, IntervalSet | SupportsSection) for s in sets)


def _is_uniform(members: Sequence[Member], x: Vectors) -> bool:
    """Return whether all vectors have the same constraints."""
    fields = [m.set for m in members if not isinstance(m.set, Polyhedron | Affine)]
    return all(
        size == 1 or x.axes is None or axis in x.axes
        for leaf in jax.tree.leaves(fields)
        for axis, size in enumerate(leaf.shape)
    )


def count_linear_rows(members: Sequence[Member], x: Vectors) -> int | None:
    """Return the number of rows of `solve_linear`, or None if it does not apply."""
    others = split_boxes(members)[1]
    counts: list[Any] = [_count_rows(member.set, x.length) for member in others]
    if None in counts or any(member.axes != x.axes for member in others):
        return None
    row_count = sum(counts) + x.length * _has_bounds(members)
    copies = 1 if _is_uniform(members, x) else math.prod(x.reduced_shape)
    has_square_block = row_count >= x.length - 1 > _MAX_POLYHEDRON_LENGTH
    is_small = not has_square_block and copies * row_count * x.length <= _MAX_POLYHEDRON_SIZE
    return row_count if is_small and row_count else None


def solve_linear(members: Sequence[Member], x: Vectors, signs: Array, limits: Limits) -> Solution:
    """Project onto linear sets as one polyhedron. The point has the shape of `x.to_rows()`."""

    def to_rows(field: Any) -> Array:
        return x.map(lambda v, part: jnp.full(v.shape, part, x.dtype), field).to_rows()

    (lower, upper), identity = merge_bounds(members, x), jnp.eye(x.length, dtype=x.dtype)
    blocks: list[tuple[Any, Any, Any]] = []
    for s, _ in split_boxes(members)[1]:
        if isinstance(s, Polyhedron):
            blocks.append(s.get_inequalities(x))
        elif isinstance(s, Affine):
            blocks.append((s.A, s.b, s.b))
        elif isinstance(s, Monotone):
            blocks.append((jnp.diff(identity, axis=0), 0.0, np.inf))
        else:
            is_halfspace = isinstance(s, Halfspace)
            low, high, weights, total = (Hyperplane if is_halfspace else type(s)).get_section(s)
            lower, upper = lower.map(jnp.maximum, low), upper.map(jnp.minimum, high)
            total = to_rows(total)[:, :1]
            blocks.append((to_rows(weights)[:, None], -np.inf if is_halfspace else total, total))
    if _has_bounds(members):
        blocks.append((identity, to_rows(lower), to_rows(upper)))

    def stack_blocks(part: int) -> Array:
        shapes = ((len(signs), *b[0].shape[-2:])[: 2 if part else 3] for b in blocks)
        pairs = zip(blocks, shapes, strict=True)
        return jnp.concatenate([jnp.full(shape, b[part], x.dtype) for b, shape in pairs], 1)

    rows, low, high = map(stack_blocks, range(3))
    if _is_uniform(members, x):
        return project_polyhedron(x.to_rows(), rows[0], low[0], high[0], signs, limits)
    project = jax.vmap(functools.partial(project_polyhedron, limits=limits))
    z, signs, counts, status = project(x.to_rows()[:, None], rows, low, high, signs[:, None])
    return Solution(z[:, 0], signs[:, 0], counts.max(), status[:, 0])
