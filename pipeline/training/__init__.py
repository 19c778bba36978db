"""Data-parallel training: the step, the loop around it, validation and checkpoints."""
