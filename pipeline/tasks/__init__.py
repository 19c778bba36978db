"""What a model learns from: examples, their split, the objectives and their evaluation. The heads are in `heads`."""
