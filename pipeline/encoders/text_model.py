"""--text-model: finds, loads and runs a model of sentence-transformers. Its vectors become numeric features.

Only settings and safetensors are downloaded. The model is then loaded from the disk, and none of its own code runs.
"""

import functools
import hashlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.formats.types import TextModel
from partitioning.io import Flag, InputError, fingerprint

_SUFFIXES = (".json", ".txt", ".model", ".safetensors")
_OTHER_FORMATS = ("onnx", "openvino")  # folders of the same weights for other libraries
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*/)?(?P<model>\w[\w.-]*)(@(?P<revision>[\w.-]+))?")
_FLAG = Flag("text_model")


def find_text_model(given: str) -> tuple[str, str]:
    """Returns the full name and the revision of what --text-model says. A model of the hub is downloaded."""
    _require_library()
    folder = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(folder):
        return folder, _digest(folder)
    parts = _HUB_NAME.fullmatch(given)
    if not parts:
        raise InputError(
            _FLAG, f": {given!r} is neither a folder nor a name such as sentence-transformers/all-MiniLM-L6-v2."
        )
    name = (parts["owner"] or "sentence-transformers/") + parts["model"]
    return name, Path(_download(name, parts["revision"])).name


def describe_text_model(name: str, revision: str) -> TextModel:
    """Loads a model, to learn the width of its vectors."""
    return TextModel(name, revision, _encode(_load(name, revision), ["width"], "cpu").shape[1])


def check_text_model(model: TextModel) -> None:
    """Refuses a text model that is gone, or whose files have changed."""
    _files_of(model.name, model.revision)


def encode_texts(model: TextModel, texts: pa.Array, device: str = "cpu") -> np.ndarray:
    """Returns [texts, width] in float16: a vector of unit length for each text, none of which may be null."""
    if not len(texts):
        return np.empty((0, model.width), np.float16)
    return _encode(_load(model.name, model.revision), texts.to_pylist(), device)


def release_text_model() -> None:
    """Frees the model's memory, which on a GPU the next stage may need."""
    _load.cache_clear()


def _encode(loaded: Any, texts: list[str], device: str) -> np.ndarray:
    vectors: np.ndarray = loaded.encode(texts, device=device, normalize_embeddings=True, show_progress_bar=False)
    return vectors.astype(np.float16)


@functools.lru_cache(1)
def _load(name: str, revision: str) -> Any:
    folder = _files_of(name, revision)
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        return SentenceTransformer(
            folder, device="cpu", trust_remote_code=False, local_files_only=True, model_kwargs={"use_safetensors": True}
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"The text model {name} cannot be loaded: {str(error).splitlines()[0]}",
            advice="Choose a model of sentence-transformers that has safetensors weights and no code of its own.",
        ) from None


def _files_of(name: str, revision: str) -> str:
    """Returns the folder, on this machine, of one revision of a model."""
    _require_library()
    if not os.path.isabs(name):
        return _download(name, revision)
    if not os.path.isdir(name):
        raise InputError(f"The text model {name} is not on this machine. Copy that folder to the same path here.")
    if _digest(name) != revision:
        raise InputError(
            f"The files of the text model {name} have changed, so its vectors would mean something else.",
            advice="Restore them, or partition and train again.",
        )
    return name


def _require_library() -> None:
    if not importlib.util.find_spec("sentence_transformers"):
        raise InputError("A text model needs sagepipe's extra 'text': pip install 'sentence-transformers>=6'.")


def _download(name: str, revision: str | None) -> str:
    """Returns the model's folder in Hugging Face's cache, which is named after its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        folder: str = snapshot_download(
            name,
            revision=revision,
            allow_patterns=[f"*{suffix}" for suffix in _SUFFIXES],
            ignore_patterns=[f"{other}/*" for other in _OTHER_FORMATS],
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"The text model {name} is not a folder, and cannot be downloaded: {str(error).splitlines()[0]}",
            advice="Check its name, or download it elsewhere and give its folder.",
        ) from None
    return folder


def _digest(folder: str) -> str:
    """Returns the revision of a model in a folder: a digest of its settings and weights."""
    digests = {}
    for path in sorted([*Path(folder).glob("*"), *Path(folder).glob("[!.]*/*")]):
        name = path.relative_to(folder)
        if path.is_file() and path.suffix in _SUFFIXES and name.parts[0] not in _OTHER_FORMATS:
            with path.open("rb") as file:
                digests[name.as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    if not any(name.endswith(".safetensors") for name in digests):
        raise InputError(
            f"The text model {folder} has no file of safetensors weights.",
            advice="Give the folder that `SentenceTransformer.save` wrote.",
        )
    return fingerprint(digests)
