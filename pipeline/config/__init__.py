"""Settings, their defaults, and all that a driver decides before any work starts. Nothing here imports torch."""
