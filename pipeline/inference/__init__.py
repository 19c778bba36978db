"""Deterministic inference with a saved model, and the embeddings that it writes.

A node reads all its neighbours, except with timed edges or the LSTM aggregator.
"""
