"""Contract tests for your own set, solver or oracle. The built-in ones pass the same tests."""

from projgrad.testing._brute_force import check_oracle, check_solver
from projgrad.testing._sets import check_set

__all__ = ["check_oracle", "check_set", "check_solver"]
