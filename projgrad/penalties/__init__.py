"""Penalties: non-smooth terms of the objective, which `constrain` minimizes exactly."""

from projgrad.penalties._base import AbstractPenalty
from projgrad.penalties._elementwise import L1, ElasticNet
from projgrad.penalties._norms import GroupL1, Nuclear, TotalVariation

__all__ = ["L1", "AbstractPenalty", "ElasticNet", "GroupL1", "Nuclear", "TotalVariation"]
