"""Sections that measure time, memory and compile time."""
