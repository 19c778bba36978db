"""Heads: what a model predicts from embeddings, with the loss, the metrics and the output columns."""
