"""Neighbour sampling: the samplers, and the `NeighborLoader` that turns seeds into a mini-batch."""
