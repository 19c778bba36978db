"""What a worker runs for a whole job, in order: set up, train, save, score and report."""
