"""What the user says of their tables: flags, `nodes` and `edges`, or `tables` and `questions`. DuckDB lives here."""
