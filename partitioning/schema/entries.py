"""What all entries of a schema's file have in common: names, keys and paths."""

import posixpath
import re
from typing import Any

from partitioning.io import Flag, InputError, Settings, is_local, listed, setting
from partitioning.io.errors import suggestion
from partitioning.io.storage import absolute

_NAME = re.compile(r"\w[\w-]{0,63}")


class Static(Settings):
    """Reads the key `static` as a flag's value is read."""

    static: bool = setting("The table never changes.")


def check_name(name: object, where: str | Flag) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(where, f": a name has up to 64 letters, digits, _ and -, so {name!r} is not valid. Rename it.")


def as_name(text: str) -> str:
    """Returns any text as a name, with room for a suffix."""
    return re.sub(r"[^\w-]+|^-", "_", text)[:56] or "_"


def read_keys(section: str, entry: Any, known: list[str]) -> dict[str, Any]:
    """Returns an entry's values by the names of their settings."""
    if not isinstance(entry, dict):
        raise InputError(f"This must map keys to values, as in {{{known[0]}: my_table}}.")
    for key in (str(key).replace("_", "-") for key in entry):
        if key == "fanouts":
            raise InputError("'fanouts' belong to a model. Give them to `train`, with --relation-fanouts.")
        if key not in known:
            advice = suggestion(key, known, f"They are: {listed(known)}.")
            if ")" in key:
                advice = 'Between { and }, a comma ends a value. Put a label that has one in "quotation marks".'
            raise InputError(f"'{key}' is not a key of {section}. {advice}")
    return {key.replace("-", "_"): value for key, value in entry.items()}


def resolved(schema_url: str, path: Any) -> str:
    """Returns the URL of a table whose path may be relative to the schema."""
    if not isinstance(path, str) or not path:
        raise InputError("`path` must be a file, a folder or a glob.")
    if not is_local(path) or path.startswith(("/", "~", "file://")):
        return absolute(path)
    scheme, separator, rest = schema_url.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))
