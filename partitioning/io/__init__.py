"""What every package builds on: storage at any URL, retries, resumable tasks, errors, settings and events."""

from partitioning.io.digests import Digest
from partitioning.io.errors import BusyError, DamagedError, Flag, HeldBackError, InputError, SagepipeError, listed
from partitioning.io.progress import Stopwatch, log, track
from partitioning.io.redaction import redacted
from partitioning.io.settings import Location, PartitionSettings, Settings, TableSettings, TargetSettings, setting
from partitioning.io.storage import Folder, filesystem, fingerprint, for_each, is_local
