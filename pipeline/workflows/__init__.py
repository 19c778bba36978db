"""A worker's steps in `train`, in order: set up, fit, save, report and score. `train.py` calls them."""
