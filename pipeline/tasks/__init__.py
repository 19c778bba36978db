"""What a model learns to predict. Each task is one file, with its seeds, head, loss and metrics."""
