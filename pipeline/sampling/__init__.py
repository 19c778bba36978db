"""Neighbour sampling: from a task's seeds to the mini-batches that a model reads.

`batches` cuts the seeds into batches. For each, the `NeighborLoader` of `loader` samples hop after hop with one of
the `samplers`, finds each hop's source nodes (`frontier`), fetches their features, and returns a `MiniBatch`
(`minibatch`). `temporal` has what is added if nodes or edges have times.
"""
