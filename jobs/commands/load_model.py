"""`sagepipe.load_model`: opens a trained model in the caller's own process."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, Location
from partitioning.io.settings import Frame
from pipeline.config.settings import LayerSettings

if TYPE_CHECKING:
    import pyarrow as pa

    from jobs.commands.embed_frames import ServedModel
    from pipeline.nn.export import DglModel
    from pipeline.nn.model import Model


@dataclass(frozen=True)
class TrainedModel:
    """A trained model, as `load_model` returns it."""

    path: str = field(repr=False)  # a URL may hold a password
    _manifest: ModelManifest = field(repr=False)
    _model: "Model" = field(repr=False)

    @property
    def classes(self) -> list[Any] | None:
        """The labels that the head's outputs stand for, in order. None if the model learnt from none."""
        return self._manifest.classes

    def embed(
        self,
        nodes: Frame | Mapping[str, Frame] | None = None,
        edges: Frame | Mapping[str, Frame] | None = None,
        *,
        type: str | None = None,
        at: Any = None,
        align_to: Location | None = None,
    ) -> "pa.Table":
        """Embeds the nodes of a small graph, here and on the CPU. Returns `id`, `embedding` and any predictions.

        The frames have the columns that the model was trained on, and are the whole graph: so for a new node, give the
        rows of all nodes within as many hops as the model has layers, and their edges.

        Args:
            nodes: A data frame of nodes. With types, a dict of frames by node type.
            edges: A data frame of edges. With types, a dict of frames by relation.
            type: The node type whose rows are returned. By default it is the type that the model was trained for.
            at: The time at which you ask. A model that uses time needs it.
            align_to: A root of `nightly`. Pass it to get vectors that are comparable with that root's nights.
        """
        from jobs.commands.embed_frames import embed_frames

        return embed_frames(self._served, nodes, edges, type, at, align_to)

    @functools.cached_property
    def _served(self) -> "ServedModel":
        from jobs.commands.embed_frames import ServedModel
        from pipeline.inference.id_files import SavedIdVectors

        folder = Folder(self.path)
        return ServedModel(folder, self._manifest, self._model, SavedIdVectors(folder, self._manifest))

    def to_dgl(self) -> "DglModel":
        """Returns a torch module of real `dgl.nn.SAGEConv` layers, or of the model's --layer, on the CPU in eval mode.

        `module(graph, features)` scales the features and returns what `embed` writes. It takes a list of blocks too.
        """
        from pipeline.heads.head import head_of
        from pipeline.nn.export import DglModel

        head = None if self._manifest.labelled_relation else head_of(self._model).exported()
        return DglModel(self._model, self._manifest, head, self._served.id_vectors.of_ids).eval()


def load_model(path: Location, *, layer: str | None = None) -> TrainedModel:
    """Opens what `train` wrote. A model made with --layer opens only if `layer` names that class again."""
    from pipeline.config.model_fit import check_layer_named
    from pipeline.inference.saved_model import load_saved_model

    folder = Folder(path)
    manifest = ModelManifest.read(folder)
    check_layer_named(LayerSettings(layer=layer).layer, folder, manifest)
    return TrainedModel(folder.url, manifest, load_saved_model(folder, manifest))
