"""The class that --layer names, as one of our layers: any module that DGL calls as `layer(block, (h_src, h_dst))`.

Shapes: N nodes that the layer computes, S rows of its input (the N first), I and O the widths in and out.
"""

import contextlib
import importlib
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from partitioning.errors import InputError
from partitioning.manifest import fingerprint
from partitioning.progress import log
from pipeline.inference.sweep import Rows, Sweep
from pipeline.kernels.plain import TINY
from pipeline.model.layer import Layer
from pipeline.sampling.block import Block
from pipeline.sampling.choice import dgl_obstacle
from pipeline.sampling.dgl_import import import_dgl
from pipeline.settings import TrainSettings
from pipeline.stores.adjacency import Adjacency


class ImportedLayer(Layer):
    may_draw = True

    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__(inputs, settings)
        assert settings.layer
        options = settings.layer_options if isinstance(settings.layer_options, dict) else {}
        kind = _import_class(settings.layer)
        with _blamed(
            settings.layer,
            f"cannot be built as {kind.__name__}(inputs, outputs, **options) with the --layer-options {options}",
        ):
            self.module = _build(kind, inputs, self.outputs, options)
        self.takes_weights = "edge_weight" in inspect.signature(self.module.forward).parameters
        self._try_out(settings.layer)

    @property
    def tensors(self) -> nn.Module:
        return self.module

    def forward(self, h: Tensor, block: Block) -> Tensor:
        mask, indptr = block.mask(), nn.functional.pad(block.counts.cumsum(0), (1, 0))
        weights = None if block.weights is None else block.weights[mask]
        return self._over_lists(h, Adjacency(0, indptr, block.index[mask], weights))

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        return sweep.over_neighbours(self._over_lists, h, self.outputs)

    def _over_lists(self, h: Tensor, lists: Adjacency) -> Tensor:
        if not lists.nodes:  # a worker's empty share, which not every layer takes, must still give zero gradients
            return h.new_zeros(0, self.outputs) + sum(tensor.sum() for tensor in self.module.parameters())
        arrays = lists.indptr, lists.indices, torch.arange(len(lists.indices), device=h.device)
        block = import_dgl().create_block(
            ("csc", arrays), num_src_nodes=len(h), num_dst_nodes=lists.nodes, device=h.device
        )
        return call_layer(self.module, block, h, lists.weights)

    @torch.no_grad()
    def _try_out(self, name: str) -> None:
        """Refuses a layer that fails, or whose output for a node depends on the other nodes of its block.

        Inference in chunks could not be exact with such a one. The trial also gives lazy modules their parameters.
        """
        h = torch.randn(7, self.inputs, generator=torch.Generator().manual_seed(0))
        whole = Adjacency(0, torch.tensor([0, 2, 5, 6, 6]), torch.tensor([4, 5, 4, 5, 6, 4]), None)
        self.module.eval()
        with _blamed(name, "fails when called as layer(block, (h_src, h_dst))"):
            together, alone = self._over_lists(h, whole), self._over_lists(h, whole.of(range(1)))
        self.module.train()
        if together.shape != (whole.nodes, self.outputs):
            raise InputError(
                f"--layer {name} must return a row of --dim ({self.outputs}) values for each destination node, or one "
                f"for each head. For {whole.nodes} nodes it gave the shape {tuple(together.shape)}."
            )
        if not together.isfinite().all():
            raise InputError(f"--layer {name} gives values that are not finite, perhaps for a node with no neighbours.")
        if not torch.allclose(together[:1], alone, rtol=1e-3, atol=1e-4):
            raise InputError(
                f"The output of --layer {name} for a node depends on the other nodes in its block, or is random in "
                "eval mode, so its embeddings could not be exact. For GraphConv, give --layer-options '{norm: right}'."
            )
        if not any(tensor.requires_grad for tensor in self.module.parameters()):
            raise InputError(f"--layer {name} has no parameters to train.")


def call_layer(module: nn.Module, block: Any, h: Tensor, weights: Tensor | None) -> Tensor:
    """[S, I] to [N, O], on a DGL block or graph. Several heads, as GATConv gives, are averaged.

    Each node's edge `weights` are scaled to a mean of one, with which DGL's mean is the weighted mean that ours is.
    """
    given = {}
    if weights is not None and len(weights):
        ops = import_dgl().ops
        given["edge_weight"] = ops.e_div_v(block, weights, ops.copy_e_mean(block, weights).clamp(min=TINY))
    out: Tensor = module(block, (h, h[: block.num_dst_nodes()]), **given)
    return out.mean(1) if out.dim() == 3 else out


def check_layer_device(settings: TrainSettings, device: torch.device) -> None:
    if settings.layer and dgl_obstacle(device):
        raise InputError(
            f"--layer runs on DGL's blocks, and the installed DGL cannot put them on {device.type}. Install a CUDA "
            "build of DGL, as our image has, or use --device cpu."
        )


def _import_class(name: str) -> type[nn.Module]:
    with _blamed(name, "needs DGL, which cannot be imported"):
        import_dgl()
    if os.getcwd() not in sys.path:  # where users keep a module of their own, and `python -m` would look
        sys.path.append(os.getcwd())
    with _blamed(name, "cannot be imported. Its module must be installed, or be in the working directory"):
        importlib.import_module(name.partition(":")[0])
    with _blamed(name, "is not in its module. Check the class's spelling"):
        kind = pkgutil.resolve_name(name)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"--layer {name} is not a subclass of torch.nn.Module.")
    return kind


def _build(kind: Any, inputs: int, outputs: int, options: dict[str, Any]) -> nn.Module:
    accepted = list(inspect.signature(kind).parameters)
    if "allow_zero_in_degree" in accepted:  # real graphs have nodes with no neighbours
        options = {"allow_zero_in_degree": True} | options
    arguments: tuple[Any, ...] = inputs, outputs
    if accepted[:1] == ["apply_func"]:  # GINConv takes no widths, but the perceptron of its paper
        arguments = (nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs)),)
    module: nn.Module = kind(*arguments, **options)
    return module


@contextlib.contextmanager
def _blamed(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        module = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module]
        where = f", at line {lines[-1]} of {module}" if lines else ""
        raise InputError(f"--layer {name} {what} ({type(error).__name__}: {error}{where}).") from error


def source_digest(layer: str | None) -> str | None:
    """A digest of the file that defines the class. One that was made in a notebook has none."""
    try:
        return layer and fingerprint(inspect.getsource(sys.modules[_import_class(layer).__module__]))
    except (OSError, TypeError):
        return None


def warn_if_edited(folder: object, model: dict[str, Any]) -> None:
    """The caller must have had the user name the model's layer, since this imports it."""
    if (trained := model.get("layer_source")) and trained != source_digest(layer := model["settings"]["layer"]):
        log.warning(
            "The file of %s has changed since %s was trained. If the class has, train with --overwrite.", layer, folder
        )
