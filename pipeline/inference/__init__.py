"""Exact, layer-wise inference over all neighbours, and the embeddings that it writes."""
