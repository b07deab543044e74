"""Measurements of projgrad and its peers. Run `python -m benchmarks --help`.

`benchmarks.harness.sections` describes how to add a section.
"""
