"""The user's tables become a partitioned graph; that format, its reader, and storage access. Private."""
