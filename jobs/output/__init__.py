"""How a job claims its output folder, holds a lease on it, and commits a whole result to it."""
