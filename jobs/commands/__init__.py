"""One job a file. Each imports what is heavy only when it runs, so that `--help` stays quick."""
