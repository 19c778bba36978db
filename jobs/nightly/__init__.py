"""Makes a night's embeddings, and publishes them under a root that readers can trust."""
