"""Sets: arrays in, nearest point out."""

from projgrad._kernels.vectors import Vectors
from projgrad.sets._balls import GroupL1Ball, L1Ball, L2Ball
from projgrad.sets._base import AbstractSet
from projgrad.sets._boxes import Box, LinfBall, NonNegative
from projgrad.sets._cones import Monotone, SecondOrderCone
from projgrad.sets._convolution import ConvSpectralBall
from projgrad.sets._custom import PerShard, Set
from projgrad.sets._fields import per_entry, per_vector
from projgrad.sets._intersection import Intersection
from projgrad.sets._linear import Affine, Halfspace, Hyperplane, Span
from projgrad.sets._matrices import PSD, LowRank, SkewSymmetric, Symmetric
from projgrad.sets._matrix_balls import NuclearBall, SpectralBall
from projgrad.sets._polytopes import Birkhoff, Polyhedron, Transport
from projgrad.sets._section import BoxSection, CappedSimplex
from projgrad.sets._simplex import Simplex
from projgrad.sets._sparse import NMSparse, Sparse, SparseSimplex
from projgrad.sets._spheres import L1Sphere, L2Shell, L2Sphere
from projgrad.sets._stiefel import Rotation, Stiefel

__all__ = [
    "PSD",
    "AbstractSet",
    "Affine",
    "Birkhoff",
    "Box",
    "BoxSection",
    "CappedSimplex",
    "ConvSpectralBall",
    "GroupL1Ball",
    "Halfspace",
    "Hyperplane",
    "Intersection",
    "L1Ball",
    "L1Sphere",
    "L2Ball",
    "L2Shell",
    "L2Sphere",
    "LinfBall",
    "LowRank",
    "Monotone",
    "NMSparse",
    "NonNegative",
    "NuclearBall",
    "PerShard",
    "Polyhedron",
    "Rotation",
    "SecondOrderCone",
    "Set",
    "Simplex",
    "SkewSymmetric",
    "Span",
    "Sparse",
    "SparseSimplex",
    "SpectralBall",
    "Stiefel",
    "Symmetric",
    "Transport",
    "Vectors",
    "per_entry",
    "per_vector",
]
