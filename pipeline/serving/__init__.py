"""Answers about a few nodes at a time, from a graph and a model that stay in memory. It knows nothing of HTTP."""
