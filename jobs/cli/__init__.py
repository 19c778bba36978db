"""The `sagepipe` command: its parser, its printed results, and how it starts on a cluster."""
