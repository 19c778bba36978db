"""The entry point of a submitted job: `python -m jobs.cli.submitted COMMAND...`, in the folder that was uploaded."""

import json
import os
import signal
import sys
import threading
import time

from jobs.cluster.connect import COMMAND_FILE, SUBMISSION_VARIABLE

_SECONDS_TO_CLEAN_UP = 30


def end_at(deadline: float) -> None:
    """Sends this process SIGTERM at `deadline`, as a scheduler would.

    If it hangs even then, the kernel's alarm ends it.
    """

    def stop() -> None:
        time.sleep(seconds)
        print("Error: its deadline has passed (--deadline-seconds). The same command resumes.", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)

    seconds = max(deadline - time.time(), 0)
    signal.alarm(int(seconds) + _SECONDS_TO_CLEAN_UP)
    threading.Thread(target=stop, daemon=True).start()


if __name__ == "__main__":
    about = json.loads(os.environ[SUBMISSION_VARIABLE])
    print(about["first_line"], flush=True)
    if about["deadline"]:
        end_at(float(about["deadline"]))
    for path in about["paths"]:
        if not os.path.exists(path):
            print(f"Error: {path} exists only where the job was submitted. Use shared storage, such as S3.")
            sys.exit(2)
    try:
        from jobs.cli.main import main
    except ImportError as error:
        print(f"Error: the cluster's head lacks a dependency ({error}). Install sagepipe on every machine.")
        sys.exit(2)
    with open(COMMAND_FILE) as command:
        sys.argv[1:] = json.load(command)
    main()
