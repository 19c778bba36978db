"""What is learnt from a finished model for its report: baselines, feature importance and a plot."""
