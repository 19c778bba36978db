"""Where a job's work runs: in this process, or on Ray."""
