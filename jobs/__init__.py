"""What a user starts: the command line, the Python functions, Ray and publishing. Private."""
