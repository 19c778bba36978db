"""`sagepipe.load_model`: opens a trained model in the caller's own process."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError, Location
from partitioning.io.settings import Frame
from pipeline.config.settings import CacheSettings, LayerSettings

if TYPE_CHECKING:
    import pyarrow as pa

    from jobs.commands.embed_frames import LoadedModel
    from pipeline.nn.export import DglModel
    from pipeline.nn.model import Model
    from pipeline.serving.served import ServedGraph


@dataclass(frozen=True)
class TrainedModel:
    """A trained model, as `load_model` returns it."""

    path: str = field(repr=False)  # a URL may hold a password
    _manifest: ModelManifest = field(repr=False)
    _model: "Model" = field(repr=False)
    _graph: "ServedGraph | None" = field(default=None, repr=False)

    @property
    def classes(self) -> list[Any] | None:
        """The labels that the head's outputs stand for, in order. None if the model learnt from none."""
        return self._manifest.classes

    def predict(
        self,
        ids: Iterable[Any] | None = None,
        nodes: Frame | Mapping[str, Frame] | None = None,
        edges: Frame | Mapping[str, Frame] | None = None,
        *,
        type: str | None = None,
        at: Any = None,
    ) -> "pa.Table":
        """Answers as `sagepipe serve` does, for a model that was loaded with a `graph`.

        Returns `id`, `embedding` and any predictions. The frames count for this call alone.

        Args:
            ids: The nodes, or for labels on edges (source, destination) pairs. By default they are those in `nodes`.
            nodes: A data frame of new or changed nodes. With types, a dict of frames by node type.
            edges: A data frame of edges that the graph lacks. With types, a dict of frames by relation.
            type: The node type of `ids`. By default it is the one that gets predictions, or recommendations.
            at: The time at which you ask. By default it is now.
        """
        from jobs.commands.embed_frames import predict_frames

        if self._graph is None:
            raise InputError("`predict` needs a graph. Give load_model(..., graph=...), or call `embed` with all rows.")
        return predict_frames(self._graph, ids, nodes, edges, type, at)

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

        return embed_frames(self._loaded, nodes, edges, type, at, align_to)

    @functools.cached_property
    def _loaded(self) -> "LoadedModel":
        from jobs.commands.embed_frames import LoadedModel
        from pipeline.inference.id_files import SavedIdVectors

        folder = Folder(self.path)
        return LoadedModel(folder, self._manifest, self._model, SavedIdVectors(folder, self._manifest))

    def to_dgl(self) -> "DglModel":
        """Returns a torch module of real `dgl.nn.SAGEConv` layers, or of the model's --layer, on the CPU in eval mode.

        `module(graph, features)` scales the features and returns what `embed` writes. It takes a list of blocks too.
        """
        from pipeline.heads.head import head_of
        from pipeline.nn.export import DglModel

        head = None if self._manifest.labelled_relation else head_of(self._model).exported()
        return DglModel(self._model, self._manifest, head, self._loaded.id_vectors.of_ids).eval()


def load_model(path: Location, *, graph: Location | None = None, layer: str | None = None) -> TrainedModel:
    """Opens what `train` wrote.

    Args:
        graph: What `partition` wrote. It is read into memory and embedded, for `predict`.
        layer: The class of --layer. A model that was made with one opens only if it is named again.
    """
    from pipeline.config.model_fit import check_layer_named
    from pipeline.inference.saved_model import load_saved_model

    folder = Folder(path)
    manifest = ModelManifest.read(folder)
    check_layer_named(LayerSettings(layer=layer).layer, folder, manifest)
    served = None
    if graph is not None:
        from pipeline.config.run_settings import InferenceSettings
        from pipeline.serving.opening import spec_of_folders
        from pipeline.serving.served import ServedGraph

        served = ServedGraph(spec_of_folders(Folder(graph), folder, InferenceSettings(layer=layer)), CacheSettings())
    return TrainedModel(folder.url, manifest, load_saved_model(folder, manifest), served)
