"""Public graphs, from their published files to a node table and an edge table."""
