"""Starts the weights of the destinations' features from a ridge regression onto their pretrained embeddings.

A new destination has nothing but its features, and the few steps after pretraining would not teach those enough.

Shapes: N sampled destinations, F their features and a constant, D the embeddings' width.
"""

import torch
import torch.nn.functional as F

from partitioning.formats.types import EdgeType
from pipeline.encoders.column_encoder import Stage
from pipeline.kernels import dense
from pipeline.nn.mean import MeanLayer
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Store
from pipeline.tasks.task import Task
from pipeline.training.fit_encoders import sample_batches

_SEEDS = 4096
_MOST_FEATURES = 4096
_RIDGE = 0.1  # for each row, of standardised features
_SCALE = 0.1  # small beside an id vector, so that it decides only where there is none


@torch.no_grad()
def start_feature_weights(
    model: Model, task: Task, edge_type: EdgeType, store: Store, batch_size: int, group: ProcessGroup
) -> None:
    """Changes the first layer of `edge_type` in place. A collective."""
    node_type = edge_type[2]
    width = model.encoders[node_type].width(Stage.STORED)
    if not 0 < width <= _MOST_FEATURES:
        return
    model.eval()
    loader = model.layers.loader(store)
    sums = torch.zeros(width + 1, width + 1 + model.layers.dim, dtype=torch.float64)
    for sampled in sample_batches(model, task, store, batch_size, group, _SEEDS):
        batch = model.with_all_inputs(loader.fetch_features(sampled))
        outputs = batch.dst_nodes[-1]
        by_type = model.embed(batch).split([len(nodes) for nodes in outputs.values()])
        z = by_type[list(outputs).index(node_type)]  # [N, D]
        x = F.pad(dense(batch.features[node_type])[: len(z), :width], (0, 1), value=1.0).cpu().double()  # [N, F]
        sums += x.T @ torch.cat([x, z.cpu().double()], 1)
    gram, products = group.all_reduce(sums).split([width + 1, model.layers.dim], 1)
    weights = _SCALE * torch.linalg.solve(gram + _RIDGE * gram[-1, -1] * torch.eye(width + 1), products).T  # [D, F]

    layer = model.layers.stack[0][edge_type]
    assert isinstance(layer, MeanLayer)
    weights = weights.float().to(store.device)
    layer.fc_self.weight[:, :width] += weights[:, :-1]
    layer.fc_self.bias.add_(weights[:, -1])
