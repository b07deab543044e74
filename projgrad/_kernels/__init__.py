"""Numerical kernels: arrays in, arrays out. No other package depends on the platform."""
