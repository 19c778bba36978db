"""The machine learning: stores, samplers, layers, tasks, training, inference and analysis. It imports no Ray."""
