"""Top-k search over embeddings, for `recommend` and `similar --all`: exact in blocks, or approximate with faiss.

A *source* is a node that gets results, which is often called a query. A *candidate* is a node that may be one.
"""
