"""Reads the YAML files that users write: --config and --schema."""

import collections
import itertools
import math
from typing import Any

import yaml

from partitioning.io.errors import InputError
from partitioning.io.storage import filesystem

# Aliases may make a document so many times as long, and add so many characters at most.
_MAX_ALIAS_FACTOR = 100
_MAX_ALIAS_GROWTH = 1_000_000


class _BoundedLoader(yaml.SafeLoader):
    """Refuses aliases that nest, by which a few lines can stand for billions of values."""

    def construct_document(self, node: yaml.Node) -> Any:
        written = node.end_mark.index + 1
        limit = min(_MAX_ALIAS_FACTOR * written, written + _MAX_ALIAS_GROWTH)
        if _expanded_length(node, {}) > limit:
            raise yaml.YAMLError(
                f"its aliases (*name) expand to more than {limit:,} characters. Write it without nested aliases."
            )
        return super().construct_document(node)


def _expanded_length(node: yaml.Node, known: dict[yaml.Node, float]) -> float:
    """Returns about how long a node would be with its aliases written out. Each node is measured only once."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    if node not in known:
        known[node] = math.inf  # which is the answer if the node contains itself
        children = itertools.chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 1.0 + sum(_expanded_length(child, known) for child in children)
    return known[node]


def load_yaml(text: str) -> Any:
    """Does what `yaml.safe_load` does, but raises `YAMLError` for aliases that would take too long to expand."""
    return yaml.load(text, _BoundedLoader)


class _TextLoader(_BoundedLoader):
    """Values stay text until a setting reads them. YAML would take `2:4` for 124, and `no` for false."""

    def compose_mapping_node(self, anchor: Any) -> Any:
        """Refuses a key that is there twice, of which YAML would keep the last in silence."""
        node = super().compose_mapping_node(anchor)
        keys = collections.Counter(key.value for key, _ in node.value if isinstance(key.value, str))
        twice = [key for key, count in keys.items() if count > 1]
        if twice:
            raise yaml.YAMLError(f"the key '{twice[0]}' is there twice, from line {node.start_mark.line + 1} on.")
        return node


for _kind in ("int", "float", "timestamp", "bool"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_yaml(url: str, flag: str, example: str, as_text: bool = True) -> dict[Any, Any]:
    """Returns the mapping in the file that `flag` names. `example` shows what it should hold, for a refusal."""
    fs, path = filesystem(url)
    try:
        content = yaml.load(fs.cat_file(path), _TextLoader if as_text else _BoundedLoader) or {}
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(f"{flag} {url} is not a file. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{url} is not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{url} is nested too deeply. It must hold lines such as `{example}`.") from None
    if not isinstance(content, dict):
        raise InputError(f"{url} must hold lines such as `{example}`.")
    return content
