"""Writes a graph from tables, out of core, as independent tasks."""
