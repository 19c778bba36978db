"""Notices that the code of a --layer is no longer what a model was trained with.

Two things tell. Digests of its files show any edit, even a harmless one. The trained layers' outputs on a fixed block
show that they compute something else, whatever the cause: an edit, a library's upgrade or a notebook's cell.
"""

import ast
import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from partitioning.formats.manifest import ModelManifest
from partitioning.io import InputError, fingerprint, listed, log
from pipeline.nn.dgl_layer import DglLayer, import_class
from pipeline.nn.model import Model

_LIBRARIES = {"dgl", "torch", "sagepipe", "pipeline", "partitioning", "jobs", *sys.stdlib_module_names}
_TOLERANCE = 1e-3  # of an output's length, for another machine's rounding


def source_digest(layer: str | None) -> str | None:
    """Returns a digest of the file that defines a --layer, or of the methods of a class from a notebook."""
    if not layer:
        return None
    kind = import_class(layer)
    try:
        return fingerprint(inspect.getsource(sys.modules[kind.__module__]))
    except (OSError, TypeError, KeyError):
        methods = [method.__code__ for method in vars(kind).values() if inspect.isfunction(method)]
        constants = [value for code in methods for value in code.co_consts if isinstance(value, int | float | str)]
        return fingerprint([[(code.co_code.hex(), code.co_names) for code in methods], repr(constants)])


def import_digests(layer: str | None) -> dict[str, str]:
    """Returns a digest of each other module of the user's that a --layer imports, however indirectly."""
    if not layer:
        return {}
    defining = import_class(layer).__module__
    waiting = [layer.partition(":")[0], defining]
    packages = {name.partition(".")[0] for name in waiting}
    digests = {}
    while waiting:
        name = waiting.pop()
        path = None if name in digests else _users_file(name, packages)
        if path:
            source = importlib.util.decode_source(path.read_bytes())
            digests[name] = fingerprint(source)
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            waiting += _imported_names(source, package)
    return {name: digests[name] for name in sorted(digests) if name != defining}


def _users_file(module: str, packages: set[str]) -> Path | None:
    """Returns a module's source file, unless it is a library's. The `packages` are the user's even if installed."""
    top = module.partition(".")[0]
    if top in _LIBRARIES:
        return None
    try:
        if top not in packages:  # asked first, since to find a submodule imports its package
            top_spec = importlib.util.find_spec(top)
            if not top_spec or _is_installed([top_spec.origin or "", *(top_spec.submodule_search_locations or ())]):
                return None
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):  # such as a function's name after `from module import`
        return None
    path = Path(spec.origin or "") if spec else None
    return path if path and path.suffix == ".py" and path.is_file() else None


def _is_installed(paths: list[str]) -> bool:
    return any(part in ("site-packages", "dist-packages") for path in paths for part in Path(path).parts)


def _imported_names(source: str, package: str) -> Iterator[str]:
    """Yields every name that may be a module that `source` imports, inside functions too."""
    with contextlib.suppress(SyntaxError, ImportError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                dots = "." * node.level
                module = importlib.util.resolve_name(dots + (node.module or ""), package)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)


def edited_modules(manifest: ModelManifest) -> list[str]:
    """Names the modules of a model's --layer that have changed since. It imports them: see `check_layer_named`."""
    if not manifest.layer:
        return []
    digests = import_digests(manifest.layer)
    edited = [name for name, digest in manifest.layer_imports.items() if digests.get(name) != digest]
    if manifest.layer_source and manifest.layer_source != source_digest(manifest.layer):
        edited.insert(0, import_class(manifest.layer).__module__)
    return edited


def layer_outputs(manifest: ModelManifest, model: Model) -> list[list[float]]:
    """Returns what the layers of a model on the CPU make of a fixed block, in two numbers for each row."""
    layers = [layer for of_depth in model.layers.stack for layer in of_depth.values()]
    weighted = any(relation.tables.weight_column for relation in manifest.relations.values())
    return [row for layer in layers if isinstance(layer, DglLayer) for row in layer.signature(weighted).tolist()]


def check_unedited(folder: object, manifest: ModelManifest, model: Model) -> None:
    """Refuses a loaded model whose --layer no longer computes what it was trained to."""
    edited = edited_modules(manifest)
    if manifest.layer_outputs:
        before = np.array(manifest.layer_outputs)
        lengths = before[:, :1]
        differs = (np.abs(np.array(layer_outputs(manifest, model)) - before) > _TOLERANCE * lengths + 1e-6).any()
    else:  # up to format version 3, only the file tells
        differs = any(name.partition(".")[0] not in _LIBRARIES for name in edited)
    if differs:
        cause = f"The code of {listed(edited)}" if edited else "Something that it uses, such as a library,"
        raise InputError(
            f"--layer {manifest.layer} is not what {folder} was trained with, so its results would be wrong. {cause} "
            "has changed since. Restore that, or train a new model, if you like with --init-from this one."
        )
    if edited:
        log.warning(
            "The code of %s has changed since %s was trained. Its layers give the same outputs on a test input.",
            listed(edited),
            folder,
        )
