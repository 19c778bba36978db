"""The learning: stores, samplers, layers, objectives, the training loop and inference. Private."""
