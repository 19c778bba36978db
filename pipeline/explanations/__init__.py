"""Explanations of a prediction: how much each input accounts for, by integrated gradients."""
