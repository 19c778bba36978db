"""The arithmetic of `nightly`: alignment, drift, the change feed, feature shift and the checks on them."""
