"""A start for the id vectors of link prediction, from a few dozen steps on all edges at once."""
