"""What a submitted job starts with: `python -m jobs.cluster.entry COMMAND...`, in the folder that was shipped."""

import json
import os
import sys

PATHS = "SAGEPIPE_SUBMITTED_PATHS"  # local paths of the command that exist where it was submitted

if __name__ == "__main__":
    for path in json.loads(os.environ.get(PATHS, "[]")):
        if not os.path.exists(path):
            print(f"Error: {path} exists only where the job was submitted. Use shared storage, such as S3.")
            sys.exit(2)
    try:
        from sagepipe import main
    except ImportError as error:
        print(f"Error: the cluster's head lacks a dependency ({error}). Install sagepipe on every machine.")
        sys.exit(2)
    main()
