"""The report of a training run or a night: one HTML file that needs no other, and JSON Lines."""
