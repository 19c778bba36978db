"""The model: its feature encoder, its layers, and the stack of them."""
