"""--layer: any module that DGL calls as `layer(block, (h_src, h_dst))`, wrapped as one of our layers.

Shapes: N destination nodes, S source nodes, I and O the widths of the input and the output.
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

from partitioning.formats.graph import WEIGHT
from partitioning.io import InputError
from pipeline.config.settings import TrainSettings
from pipeline.kernels.plain import TINY
from pipeline.nn.layer import FullGraph, InFeats, Layer, LazyRows
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import mix, top_bits
from pipeline.sampling.dgl_import import import_dgl
from pipeline.sampling.samplers import dgl_obstacle
from pipeline.stores import Adjacency

# The block of a layer's signature: each destination's number of neighbours, and the size of its inputs and theirs.
_SIGNATURE_ROWS = ((0, 1.0), (1, 1.0), (2, 0.01), (5, 0.1), (3, 30.0), (12, 3.0), (70, 1.0))


class DglLayer(Layer):
    """Builds the class that --layer names, checks it on a tiny graph, and calls it on real DGL blocks."""

    uses_torch_rng = True

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__(in_feats, settings)
        assert settings.layer
        options = settings.layer_options if isinstance(settings.layer_options, dict) else {}
        kind = import_class(settings.layer)
        with _as_input_error(
            settings.layer,
            f"cannot be built as {kind.__name__}(inputs, outputs, **options) with the --layer-options {options}",
        ):
            self.module = _build(kind, in_feats, self.out_feats, options)
        self.takes_edge_weights = "edge_weight" in inspect.signature(self.module.forward).parameters
        self._name = settings.layer
        self._try_out(settings.layer)

    @property
    def saved_module(self) -> nn.Module:
        return self.module

    def forward(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        mask = block.mask()
        indptr = nn.functional.pad(block.counts.cumsum(0), (1, 0))
        edata = {name: values[mask] for name, values in block.edata.items() if name == WEIGHT}
        return self._call(h_src, h_dst, Adjacency(0, indptr, block.index[mask], edata))

    def infer(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        return graph.over_neighbours(self._call, h_src, h_dst, self.out_feats)

    def _call(self, h_src: Tensor, h_dst: Tensor, edges: Adjacency) -> Tensor:
        """Calls the module on a real DGL block of `edges`."""
        if not edges.num_nodes:  # not every module takes an empty block, but a worker without seeds needs gradients too
            return h_dst.new_zeros(0, self.out_feats) + sum(tensor.sum() for tensor in self.module.parameters())
        h_src = h_src if len(h_src) else h_src.new_zeros(1, h_src.shape[1])
        csc = "csc", (edges.indptr, edges.indices, torch.arange(len(edges.indices), device=h_src.device))
        block = import_dgl().create_block(csc, len(h_src), edges.num_nodes, device=h_src.device)
        return call_layer(self.module, block, h_src, h_dst, edges.edata.get(WEIGHT))

    @torch.no_grad()
    def signature(self, weighted: bool) -> Tensor:
        """Returns, for each row that it gives on a fixed block, the row's length and its product with a fixed one."""
        degrees = torch.tensor([degree for degree, _ in _SIGNATURE_ROWS])
        sizes = torch.tensor([[size] for _, size in _SIGNATURE_ROWS])
        num_edges = int(degrees.sum())
        h_src = _fixed_values(len(degrees) + num_edges, self.in_feats.src)
        h_src *= torch.cat([sizes, sizes.repeat_interleave(degrees, 0)])  # the sources begin with the destinations
        h_dst = _fixed_values(len(degrees), self.in_feats.dst) * sizes
        edata = {WEIGHT: 1 + torch.arange(num_edges).float() % 3} if weighted else {}
        indptr = nn.functional.pad(degrees.cumsum(0), (1, 0))
        edges = Adjacency(0, indptr, len(degrees) + torch.arange(num_edges), edata)
        was_training = self.module.training
        self.module.eval()
        with _as_input_error(self._name, "fails when called as layer(block, (h_src, h_dst))"):
            rows = self._call(h_src, h_dst, edges).float().nan_to_num().double()
        self.module.train(was_training)
        return torch.stack([rows.norm(dim=1), rows @ _fixed_values(1, self.out_feats)[0].double()], 1)

    @torch.no_grad()
    def _try_out(self, name: str) -> None:
        """Refuses a layer that fails, or whose output for a node depends on the other nodes of its block.

        Inference in chunks could not be exact with such a one. The trial also gives lazy modules their parameters.
        """
        h_src = torch.randn(7, self.in_feats.src, generator=torch.Generator().manual_seed(0))
        h_dst = torch.randn(7, self.in_feats.dst, generator=torch.Generator().manual_seed(0))
        whole = Adjacency(0, torch.tensor([0, 2, 5, 6, 6]), torch.tensor([4, 5, 4, 5, 6, 4]))
        self.module.eval()
        with _as_input_error(name, "fails when called as layer(block, (h_src, h_dst))"):
            together = self._call(h_src, h_dst[:4], whole)
            alone = self._call(h_src, h_dst[:1], whole.slice(range(1)))
        self.module.train()
        if together.shape != (whole.num_nodes, self.out_feats):
            raise InputError(
                f"--layer {name} must return a row of --dim ({self.out_feats}) values for each destination node, or "
                f"one for each head. For {whole.num_nodes} nodes it gave the shape {tuple(together.shape)}."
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


def _fixed_values(rows: int, width: int) -> Tensor:
    """Returns numbers from -1 to 1 that look random, and are the same in every release of torch."""
    return (top_bits(mix(torch.arange(rows * width)), 16) / 2**15 - 1).view(rows, width)


def call_layer(module: nn.Module, block: Any, h_src: Tensor, h_dst: Tensor, edge_weights: Tensor | None) -> Tensor:
    """Maps [S, I] and [N, I] to [N, O], on a DGL block or graph."""
    return one_head(module(block, (h_src, h_dst), **weight_argument(block, edge_weights)))


def weight_argument(block: Any, edge_weights: Tensor | None) -> dict[str, Tensor]:
    """Scales each node's `edge_weights` to a mean of one, which makes DGL's mean the weighted mean that ours is."""
    if edge_weights is None or not len(edge_weights):
        return {}
    ops = import_dgl().ops
    return {"edge_weight": ops.e_div_v(block, edge_weights, ops.copy_e_mean(block, edge_weights).clamp(min=TINY))}


def one_head(out: Tensor) -> Tensor:
    """Averages several heads, as GATConv gives."""
    return out.mean(1) if out.dim() == 3 else out


def check_layer_device(layer: str | None, device: torch.device) -> None:
    """Refuses --layer on a device that the installed DGL cannot use."""
    if layer and dgl_obstacle(device):
        raise InputError(
            f"--layer runs on DGL's blocks, and the installed DGL cannot put them on {device.type}. Install a CUDA "
            "build of DGL, as our image has, or use --device cpu."
        )


def count_layer_weights(in_feats: InFeats, settings: TrainSettings) -> int:
    """Counts the weights of one --layer without allocating them. It gives 0 for a class that cannot be built so."""
    assert settings.layer
    options = settings.layer_options if isinstance(settings.layer_options, dict) else {}
    kind = import_class(settings.layer)
    try:
        with torch.device("meta"):
            return sum(weight.numel() for weight in _build(kind, in_feats, settings.dim, options).parameters())
    except Exception:  # the user's code may raise anything, which `DglLayer` then explains
        return 0


def import_class(name: str) -> type[nn.Module]:
    """Imports the class that --layer names, or refuses the name."""
    with _as_input_error(name, "needs DGL, which cannot be imported"):
        import_dgl()
    if os.getcwd() not in sys.path:  # where users keep a module of their own, and `python -m` would look
        sys.path.append(os.getcwd())
    with _as_input_error(name, "cannot be imported. Its module must be installed, or be in the working directory"):
        importlib.import_module(name.partition(":")[0])
    with _as_input_error(name, "is not in its module. Check the class's spelling"):
        kind = pkgutil.resolve_name(name)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"--layer {name} is not a subclass of torch.nn.Module.")
    return kind


def _build(kind: Any, in_feats: InFeats, out_feats: int, options: dict[str, Any]) -> nn.Module:
    accepted = list(inspect.signature(kind).parameters)
    if "allow_zero_in_degree" in accepted:  # real graphs have nodes with no neighbours
        options = {"allow_zero_in_degree": True} | options
    widths = in_feats.src if in_feats.src == in_feats.dst else tuple(in_feats)
    arguments: tuple[Any, ...] = (widths, out_feats)
    if accepted[:1] == ["apply_func"]:  # GINConv takes no widths, but the perceptron of its paper
        arguments = (nn.Sequential(nn.Linear(in_feats.src, out_feats), nn.ReLU(), nn.Linear(out_feats, out_feats)),)
    module: nn.Module = kind(*arguments, **options)
    return module


@contextlib.contextmanager
def _as_input_error(name: str, problem: str) -> Iterator[None]:
    """Turns any failure of the user's code into an input error that names the `problem` and its line."""
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        module = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module]
        where = f", at line {lines[-1]} of {module}" if lines else ""
        raise InputError(f"--layer {name} {problem} ({type(error).__name__}: {error}{where}).") from error
