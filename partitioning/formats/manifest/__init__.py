"""The dataclass of each kind of `_manifest.json`, and how it is written and read. docs/formats.md describes the keys.

A manifest is written last. It says that its folder is finished, what the folder holds, and in which format version.
Older versions are upgraded as they are read, so other packages see only today's fields.
"""

from partitioning.formats.encoding import AGE_CODES, DEGREE_BUCKETS, Encoding
from partitioning.formats.from_json import from_json
from partitioning.formats.layout import CLAIM, MANIFEST
from partitioning.formats.manifest.base import Manifest
from partitioning.formats.manifest.claim import STAGING_NAMES, Claim
from partitioning.formats.manifest.embeddings import EmbeddingsManifest, NightManifest, RecommendationsManifest
from partitioning.formats.manifest.graph import GraphManifest, Shard, TableSchema, TablesManifest
from partitioning.formats.manifest.model import (
    Curve,
    Epoch,
    LabelLink,
    LabelScale,
    ModelManifest,
    Ranking,
    Scores,
    TargetSplit,
)
from partitioning.formats.manifest.stored import FORMAT_VERSIONS, is_finished, read_stored_manifest
from partitioning.formats.manifest.targets import Question, TargetsManifest
from partitioning.io import fingerprint
