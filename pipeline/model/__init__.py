"""The layers, one aggregator a file, and their stack."""
