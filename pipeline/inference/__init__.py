"""Exact, layer-wise inference over all neighbours with a saved model, and the embeddings that it writes."""
