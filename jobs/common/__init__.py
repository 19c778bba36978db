"""What all jobs share: the decorator that makes one, their common settings, their flags, and the console."""

from jobs.common.console import in_words, printable
from jobs.common.decorator import Result, job, timed
from jobs.common.settings import JobSettings, LaunchSettings, OutputSettings
