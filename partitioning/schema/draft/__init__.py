"""Guesses a schema from a folder of tables, for `sagepipe schema`. Every guess comes with its reason."""
