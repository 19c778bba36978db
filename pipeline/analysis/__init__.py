"""What can be learnt from finished embeddings: their scores beside baselines, nearest nodes, and drift."""
