"""The intersection of several sets."""

import functools
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from projgrad._core.dataclass import dynamic_field
from projgrad._core.pytrees import FlatTree
from projgrad._core.rounding import clip
from projgrad._kernels.solution import Solution, encode_status
from projgrad._kernels.splitting import init_splitting_state, project_intersection
from projgrad._kernels.vectors import Vectors
from projgrad.sets import _combinations
from projgrad.sets._balls import L1Ball, L2Ball
from projgrad.sets._base import AbstractSet, AxisFreeSet, Projection, SetState
from projgrad.sets._binding import Group
from projgrad.sets._boxes import IntervalSet
from projgrad.sets._combinations import Member, Projector, is_radial, split_boxes
from projgrad.sets._custom import PerShard, Set, as_abstract_set, is_set
from projgrad.sets._iterative import IterativeSet, convert_rows_to_state, convert_state_to_rows
from projgrad.sets._linear import Halfspace, Hyperplane


class Intersection(AxisFreeSet, IterativeSet):
    """The points in all of the given sets.

    Boxes and `LinfBall`s merge into one box, which holds exactly. The projection is exact for:

    - a box with one `Halfspace`, `Hyperplane`, `L1Ball`, `Simplex`, `CappedSimplex` or
      `BoxSection`;
    - an `L2Ball` with one of those combinations, or with any one set that is not iterative;
    - those linear sets, `Polyhedron`, `Affine` and `Monotone`, on vectors of up to 512 entries;
    - `Sparse` or `NMSparse` with a box;
    - a centered `L2Ball`, `L2Sphere` or `L2Shell` with `LowRank`, or with `NonNegative`, one of
      `Sparse` and `NMSparse`, or both.

    Other convex sets take a splitting method, which stops on the residuals of the KKT conditions.

    Args:
        *sets: One or more sets, each with its own axes.
        max_iterations: As for `Polyhedron` if the sets are linear, and else by default 20,000.
        tolerance: As for `Polyhedron` if the sets are linear, and else the relative residual to
            reach. By default that is 4 eps, or up to 256 eps once rounding stalls the iteration.

    Raises:
        ValueError: If an argument is not a set, or is not convex and not in the list above.

    Examples:
        >>> both = Intersection(pg.sets.Simplex(), pg.sets.Box(0, 0.5))
        >>> both.project(jnp.array([2.0, 0.0, 0.0]))
        Array([0.5 , 0.25, 0.25], dtype=float32)
        >>> direction = Intersection(pg.sets.NonNegative(), pg.sets.L2Sphere(10.0))
        >>> direction.project(jnp.array([3.0, -1.0, 4.0]))
        Array([6., 0., 8.], dtype=float32)
    """

    may_be_empty = True

    sets: tuple[Any, ...] = dynamic_field()
    _member_axes: tuple[Any, ...] = field(default=(), repr=False)

    def __init__(
        self, *sets: Set, max_iterations: int | None = None, tolerance: float | None = None
    ) -> None:
        members = [m for s in sets for m in (s.sets if isinstance(s, Intersection) else [s])]
        if not members or not all(map(is_set, members)):
            raise ValueError(f"Intersection takes one or more sets as its arguments, got {sets!r}.")
        if any(isinstance(s, PerShard) for s in members):
            raise ValueError("PerShard goes around an Intersection, not inside it.")
        if any(isinstance(s, AbstractSet) and s.is_penalty for s in members):
            raise ValueError("Intersection takes no penalty. L1 and ElasticNet take box=.")
        vars(self).update(sets=tuple(members), max_iterations=max_iterations, tolerance=tolerance)
        if not self.is_convex and not _combinations.has_nonconvex_projection(members):
            raise ValueError(
                f"{self!r} has no exact projection, since a member is not convex. The supported "
                "cases are Sparse or NMSparse with a box, and a centered L2Ball, L2Sphere or "
                "L2Shell with NonNegative, Sparse, NMSparse or LowRank. See also SparseSimplex."
            )
        self.__post_init__()

    def __repr__(self) -> str:
        limits = self.get_limits()._asdict().items()
        options = [f"{name}={value}" for name, value in limits if value is not None]
        return f"Intersection({', '.join([*map(repr, self.sets), *options])})"

    @property
    def is_convex(self) -> bool:  # type: ignore[override]
        return all(s.is_convex for s in self.sets if isinstance(s, AbstractSet))

    @property
    def is_separable(self) -> bool:  # type: ignore[override]
        return all(isinstance(s, IntervalSet) for s in self.sets)

    is_exact = is_separable  # type: ignore[assignment]

    @property
    def is_jittable(self) -> bool:  # type: ignore[override]
        return all(s.is_jittable for s in self.sets)

    @property
    def _members(self) -> list[Member]:
        return list(map(Member, self.sets, self._member_axes, strict=True))

    def bind(self, tree: FlatTree, indices: Sequence[int]) -> list[Group]:
        sets = (as_abstract_set(s, tree, indices) for s in self.sets)
        if not (groups := [group for s in sets for group in s.bind(tree, indices)]):
            return []
        members = [Member(group.set, group.axes) for group in groups]
        # Vectors are independent only along the axes that no set couples.
        coupled: list[Any] = [member.axes for member in members if not member.set.is_separable]
        axes = None if not coupled or None in coupled else tuple(sorted(set().union(*coupled)))
        for radial in (m for m in members if is_radial(m.set) and not self.is_convex):
            if not all(member.is_within(radial, groups[0].arrays[0].ndim) for member in members):
                raise ValueError(
                    f"{self!r} has no exact projection for {groups[0].name}: the axes of the "
                    f"{radial.set.name}'s vectors must include those of the other sets."
                )
            axes = radial.axes
        bound_sets, member_axes = zip(*members, strict=True)
        bound = self._replace(sets=bound_sets, _member_axes=member_axes)
        return [replace(groups[0], set=bound, axes=axes)]

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        lower, upper = _combinations.merge_bounds(self._members, z)
        others = [member.set for member in split_boxes(self._members)[1]]
        balls = [s for s in others if isinstance(s, L1Ball | L2Ball)]
        if balls and (len(others) == 1 or not self.is_convex):
            # Rounding toward the point of the box that is nearest to the center keeps both.
            center = z.map(lambda v, c: jnp.full(v.shape, c), _combinations.get_center(balls[0]))
            center = center.map(lambda c, v: c.astype(v.dtype), z)
            if len(others) < len(self.sets):
                center = center.map(clip, lower, upper)
            return center.round_to_stored_between(lower, upper), z
        return lower, upper

    def _find_exact_projection(self, x: Vectors) -> Projector | None:
        if not self.is_convex:
            return functools.partial(_combinations.project_nonconvex, self._members)
        return _combinations.find_convex_projection(self._members, x.leaves[0].ndim)

    def _list_projections(self, x: Vectors) -> list[Projector]:
        """Return the terms of the splitting. The first holds exactly, and includes the boxes."""
        first, others = split_boxes(self._members)
        planes = [i for i, m in enumerate(others) if isinstance(m.set, Halfspace | Hyperplane)]
        if planes or not first:
            first.append(others.pop(planes[0] if planes else 0))
        project = _combinations.find_convex_projection(first, x.leaves[0].ndim)
        return [project or first[0].project, *(member.project for member in others)]

    def init_state(self, x: Vectors) -> SetState | None:
        if self._find_exact_projection(x):
            return None
        if row_count := _combinations.count_linear_rows(self._members, x):
            return {"active_set": jnp.zeros((row_count, *x.reduced_shape), x.dtype)}
        if len(self.sets) == 1:
            return self.sets[0].init_state(x)
        return init_splitting_state(x.replace_leaves(x.leaves * len(self._list_projections(x)[1:])))

    def project_warm(self, x: Vectors, previous: Vectors, state: SetState | None) -> Projection:
        if self.is_separable:
            return Projection(x.map(clip, *self.get_rounding_bounds(x)))
        return super().project_warm(x, previous, state)

    def solve(self, x: Vectors, previous: Vectors | None, state: SetState) -> Solution:
        if project := self._find_exact_projection(x):
            z = project(x)
            is_empty = jnp.isnan(z.max_abs())
            return Solution(z, {}, jnp.int32(0), encode_status(~is_empty, is_empty))
        limits = self.get_limits()
        if _combinations.count_linear_rows(self._members, x):
            signs = convert_state_to_rows(state["active_set"])
            z, signs, *rest = _combinations.solve_linear(self._members, x, signs, limits)
            state = {"active_set": convert_rows_to_state(signs, x)}
            return Solution(x.replace_rows(z), state, *rest)  # type: ignore[arg-type]
        if len(self.sets) == 1:
            return self.sets[0].solve(x, previous, state)
        projections = self._list_projections(x)
        return project_intersection(x, previous, state, projections, self._meets_rows, limits)

    def _meets_rows(self, z: Vectors, tolerance: float) -> Array:
        """Return whether each plane holds relative to its own terms.

        A small distance is not enough: next to a large coefficient it can be a large residual.
        """
        is_met = jnp.ones(z.reduced_shape, bool)
        for s, axes in self._members:
            if isinstance(s, Halfspace | Hyperplane):
                y = replace(z, axes=axes)
                size = abs(y * s.normal).sum() + abs(s.offset)
                # A plane through the origin has no terms at the apex of a cone.
                is_plane_met = (s.compute_violation(y) <= tolerance * size) | (s.offset == 0)
                is_met &= is_plane_met.all(z.axes, keepdims=z.axes is not None)
        return is_met

    def compute_violation(self, x: Vectors) -> Array:
        return jnp.stack(
            [jnp.max(s.compute_violation(replace(x, axes=a))) for s, a in self._members]
        )
