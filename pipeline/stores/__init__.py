"""The graph as a worker holds it: structure and features, cached on local disk."""
