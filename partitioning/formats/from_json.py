"""Turns stored JSON back into dataclasses.

It checks nothing, since a checksum has already shown that we wrote the JSON. It is not a library's because a model
must load where only torch, NumPy and Arrow are installed.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args, get_origin

from partitioning.io.settings import alternatives


def from_json(annotation: Any, value: Any) -> Any:
    """Builds the dataclass, or the list or mapping of them, that `annotation` names. Any other value stays as it is.

    Keys that are no fields are ignored, so a release may add one without a new format version.
    """
    kind = alternatives(annotation)[0]
    if isinstance(value, list) and get_origin(kind) is list:
        return [from_json(get_args(kind)[0], item) for item in value]
    if isinstance(value, dict) and get_origin(kind) in (dict, Mapping):
        return {name: from_json(get_args(kind)[1], item) for name, item in value.items()}
    if isinstance(value, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = [field for field in dataclasses.fields(kind) if field.name in value]
        return kind(**{field.name: from_json(field.type, value[field.name]) for field in fields})
    return value
