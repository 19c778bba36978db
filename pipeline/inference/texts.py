"""A worker's part in encoding texts with a --text-model."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from partitioning.construct.texts import read_texts
from partitioning.formats.layout import text_vectors_file
from partitioning.formats.text_vectors import TextVectors, write_text_vectors
from partitioning.formats.types import TextModel
from partitioning.io import Digest, Folder, track
from partitioning.io.storage import SCRATCH
from partitioning.io.tasks import once
from pipeline.encoders.text_model import encode_texts, release_text_model
from pipeline.runtime.device import choose_device
from pipeline.runtime.process_group import ProcessGroup


@dataclass(frozen=True)
class TextSpec:
    """What the workers are to encode."""

    model: TextModel
    out: Folder
    files: list[str]  # of texts, in the scratch folder of `out`
    earlier: TextVectors | None  # of the last night
    device: str


def encode_on_worker(spec: TextSpec) -> tuple[dict[str, Digest], dict[str, int]]:
    """Returns all workers' files of vectors, and how many texts were "encoded" and "reused". A collective.

    A file that an earlier try has finished is not made again, whatever the number of workers was.
    """
    group = ProcessGroup()
    device = str(choose_device(spec.device))
    own = range(group.rank, len(spec.files), group.size)
    receipts = []
    for number in track(own, "encode texts", len(own)):
        task = functools.partial(_encode_file, spec, number, device)
        receipts.append(once(spec.out, f"encode-texts-{number:06}", task))
    release_text_model()
    files: dict[str, Digest] = {}
    counts = {"encoded": 0, "reused": 0}
    for of_worker in group.all_gather_object(receipts):
        for receipt in of_worker:
            files |= receipt.files
            counts = {name: count + receipt.result[name] for name, count in counts.items()}
    return files, counts


def _encode_file(spec: TextSpec, number: int, device: str) -> dict[str, int]:
    texts = read_texts(spec.out / SCRATCH, spec.files[number])
    if spec.earlier:
        vectors = spec.earlier(texts)
    else:
        vectors = np.full((len(texts), spec.model.width), np.nan, np.float16)
    is_new = np.isnan(vectors[:, 0])
    vectors[is_new] = encode_texts(spec.model, texts.filter(pa.array(is_new)), device)
    write_text_vectors(spec.out, text_vectors_file(spec.model, number), texts, vectors)
    return {"encoded": int(is_new.sum()), "reused": int((~is_new).sum())}
