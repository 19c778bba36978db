"""`sagepipe.load_model`: opens a trained model in the caller's own process."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, Location
from pipeline.settings import LayerSettings

if TYPE_CHECKING:
    from pipeline.nn.export import DglModel
    from pipeline.nn.model import Model


@dataclass(frozen=True)
class TrainedModel:
    """A trained model, as `load_model` returns it."""

    path: str
    _manifest: ModelManifest = field(repr=False)
    _model: "Model" = field(repr=False)

    @property
    def classes(self) -> list[Any] | None:
        """The labels that the head's outputs stand for, in order. None if the model learnt from none."""
        return self._manifest.classes

    def to_dgl(self) -> "DglModel":
        """Returns a torch module of real `dgl.nn.SAGEConv` layers, or of the model's --layer, on the CPU in eval mode.

        `module(graph, features)` scales the features and returns what `embed` writes. It takes a list of blocks too.
        """
        from pipeline.inference.id_files import vectors_of_ids
        from pipeline.nn.export import DglModel

        return DglModel(
            self._model, self._manifest, functools.partial(vectors_of_ids, Folder(self.path), self._manifest)
        ).eval()


def load_model(path: Location, *, layer: str | None = None) -> TrainedModel:
    """Opens what `train` wrote. A model made with --layer opens only if `layer` names that class again."""
    from pipeline.inference.saved_model import load_saved_model
    from pipeline.inference.spec import check_layer_named

    folder = Folder(path)
    manifest = ModelManifest.read(folder)
    check_layer_named(LayerSettings(layer=layer).layer, folder, manifest)
    return TrainedModel(folder.url, manifest, load_saved_model(folder, manifest))
