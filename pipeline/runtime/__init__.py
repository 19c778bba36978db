"""What all of the pipeline builds on: devices, the process group, hashing and sampled blocks."""
