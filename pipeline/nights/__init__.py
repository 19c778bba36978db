"""The arithmetic of `nightly`: alignment, drift, the change feed, edges, feature shift and the checks on them."""
