"""One night's embeddings against the last's: their rotation, drift and change feed, and the checks."""
