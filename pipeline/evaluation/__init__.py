"""How good embeddings are for predicting labels, beside the paper's baselines."""
