"""Reads a --config file, whose settings may stand alone or in sections."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jobs.common.sections import SECTIONS, section_of
from partitioning.io import InputError
from partitioning.io.errors import suggestion
from partitioning.io.yaml_files import read_yaml

_SECTION_KEYS = [section.key for section in SECTIONS]


class _Entry(NamedTuple):
    """One `key: value` of the file, as the user spelt it."""

    section: str | None
    key: Any
    value: Any

    @property
    def place(self) -> str:
        return f"'{self.key}' in the section '{self.section}'" if self.section else f"'{self.key}'"


def read_config(url: str, settings_by_argument: Mapping[str, str]) -> dict[str, Any]:
    """Returns a file's values, by the names of the Python arguments. They are text until a setting converts them.

    Args:
        url: The file.
        settings_by_argument: Every argument that the file may give, such as `no_report`, and the setting that it sets.
    """
    read = functools.partial(read_yaml, url, "--config", "batch-size: 512")
    arguments_by_key = {_key(argument): argument for argument in settings_by_argument}
    entries: dict[str, _Entry] = {}
    for entry in _entries(url, read(), arguments_by_key):
        argument = arguments_by_key.get(_key(entry.key))
        if argument is None:
            raise _unknown(url, entry, arguments_by_key)
        if argument in entries:
            raise InputError(f"{url}: {entries[argument].place} is there again, as {entry.place}. Keep one of them.")
        _check(url, entry, section_of(settings_by_argument[argument]).key)
        entries[argument] = entry

    values = {argument: entry.value for argument, entry in entries.items()}
    # A mapping goes to the user's own code, so no setting can convert its values. YAML's types count there.
    mappings = {argument: entry for argument, entry in entries.items() if isinstance(entry.value, dict)}
    typed = read(as_text=False) if mappings else {}
    for argument, entry in mappings.items():
        values[argument] = typed.get(entry.section, typed)[entry.key]
    return values


def _key(name: Any) -> str:
    """Returns the usual spelling of a key, which is the flag's. Underscores may stand for its hyphens."""
    return str(name).rstrip("_").replace("_", "-")


def _entries(url: str, document: dict[Any, Any], known_keys: Mapping[str, str]) -> Iterator[_Entry]:
    """Yields the entries inside and outside sections. `model` and `task` are sections only if they hold a mapping."""
    for key, value in document.items():
        if key in _SECTION_KEYS and isinstance(value, dict):
            for inner_key, inner_value in value.items():
                yield _Entry(key, inner_key, inner_value)
        elif key not in _SECTION_KEYS or key in known_keys:
            yield _Entry(None, key, value)
        elif value is not None:
            raise InputError(f"{url}: '{key}' is a section. Put its settings on the lines below it, indented.")


def _check(url: str, entry: _Entry, own_section: str) -> None:
    if entry.section not in (None, own_section):
        raise InputError(f"{url}: {entry.place} belongs in the section '{own_section}', or outside all sections.")
    if isinstance(entry.value, list) and any(isinstance(item, list | dict) for item in entry.value):
        raise InputError(f"{url}: {entry.place} is nested too deeply. A list holds plain values, as in [25, 10].")


def _unknown(url: str, entry: _Entry, known_keys: Mapping[str, str]) -> InputError:
    if entry.section and entry.key in _SECTION_KEYS:
        return InputError(f"{url}: {entry.place} is a section itself. Do not indent it.")
    advice = suggestion(_key(entry.key), known_keys, "See --help-all.")
    if entry.section or not isinstance(entry.value, dict):
        return InputError(f"{url}: {entry.place} is not a setting. {advice}")
    advice = suggestion(_key(entry.key), [*_SECTION_KEYS, *known_keys], f"The sections: {', '.join(_SECTION_KEYS)}.")
    return InputError(f"{url}: {entry.place} is not a section or a setting. {advice}")
