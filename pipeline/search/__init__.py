"""Top-k search over embeddings, for `recommend` and `similar --all`: exact in blocks, or approximate with faiss."""
