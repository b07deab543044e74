"""Sections that measure the result of training."""
