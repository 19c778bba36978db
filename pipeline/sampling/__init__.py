"""Seeds become blocks of sampled neighbours."""
