"""Sections that are sized for a GPU. `benchmarks.harness.cases` describes their interface."""
