"""What a user sees of the log and of progress events."""

import sys
from types import SimpleNamespace

from jobs.common import console as console_module
from jobs.common.console import console
from partitioning.io import log, track
from partitioning.io.events import emit, listening
from partitioning.io.progress import Progress


def test_a_stage_emits_its_start_and_its_end_to_those_who_listen_meanwhile():
    heard = []
    with listening(Progress, heard.append):
        assert list(track("ab", "spell", 5, done=3)) == ["a", "b"]
    emit(Progress("too late", 0, 1))
    assert (heard[0], heard[-1]) == (Progress("spell", 3, 5), Progress("spell", 5, 5))


def test_without_a_terminal_progress_gets_a_line_only_after_a_silence(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, strftime=lambda _: "")
    monkeypatch.setattr(console_module, "time", clock)
    with console(quiet=False):
        for clock.now in range(0, 40, 4):
            emit(Progress("load", clock.now, 40, ", about 1 s left"))
            if clock.now == 20:
                log.warning("It is slow.")
    lines = ["load: 12/40, about 1 s left", "Warning: It is slow.", "load: 32/40, about 1 s left"]
    assert capsys.readouterr().err.splitlines() == lines


def test_a_terminal_has_a_bar_unless_it_is_to_be_quiet(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for quiet in (False, True):
        with console(quiet):
            emit(Progress("load [edges]", 3, 7))
            log.warning("Look [here].")
        shown = capsys.readouterr().err
        assert "Warning: Look [here]." in shown
        assert ("load [edges]" in shown, "3/7" in shown) == (not quiet, not quiet)
