"""Turns the user's tables into a partitioned graph, and defines all stored formats.

It imports neither torch nor Ray.
"""
