"""Finds, checks and reads the tables that a user points at."""
