"""A trained model in the caller's own process."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from partitioning.manifest import read_manifest
from partitioning.settings import Location
from partitioning.storage import Folder
from pipeline.settings import LayerSettings, TrainSettings

if TYPE_CHECKING:
    from pipeline.model.export import DglModel
    from pipeline.model.saved import Model


@dataclass(frozen=True)
class TrainedModel:
    """What `load_model` returns."""

    path: str
    _manifest: dict[str, Any] = field(repr=False)
    _model: "Model" = field(repr=False)

    @property
    def classes(self) -> list[Any] | None:
        """The labels that the head's outputs stand for, in order. None if the model learnt from none."""
        classes: list[Any] | None = self._manifest["classes"]
        return classes

    def to_dgl(self) -> "DglModel":
        """A torch module of real `dgl.nn.SAGEConv` layers, or of the model's --layer, on the CPU and in eval mode.

        `module(graph, features)` scales the features and returns what `embed` writes. It takes a list of blocks too.
        """
        from pipeline.model.export import DglModel

        weighted = bool(self._manifest["tables"]["weight_column"])
        return DglModel(self._model, TrainSettings(**self._manifest["settings"]), weighted).eval()


def load_model(path: Location, *, layer: str | None = None) -> TrainedModel:
    """Opens what `train` wrote. A model made with --layer opens only if `layer` names that class again."""
    from pipeline.model.fit import check_layer_named
    from pipeline.model.saved import Model

    folder = Folder(path)
    manifest = read_manifest(folder, "model")
    check_layer_named(LayerSettings(layer=layer).layer, folder, manifest)
    return TrainedModel(folder.url, manifest, Model.load(folder, manifest))
