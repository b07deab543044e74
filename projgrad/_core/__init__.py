"""Pytrees, dtypes, rounding, control flow, sharding and validation, shared by every module."""
