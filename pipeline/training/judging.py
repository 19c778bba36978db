"""Shows a judge the embeddings that it needs: sampled after each epoch, and exact at the end. Both are collectives."""

import torch
from torch import Tensor

from pipeline.group import Group
from pipeline.hashing import Keys, key_of
from pipeline.inference.exact import infer_all
from pipeline.inference.spread import Spread
from pipeline.model.sage import Sage
from pipeline.model.saved import Model
from pipeline.stores.store import Store
from pipeline.stores.view import View
from pipeline.training.objective import Judge
from pipeline.training.scores import Scores
from pipeline.worker import Worker


@torch.no_grad()
def judge_sampled(judge: Judge, network: Sage, store: Store, batch_size: int, group: Group) -> Scores:
    """The samples are the same every time, so that only the weights can change the score."""
    recipe, nodes, observed = network.recipe(store.max_degree), [], []
    for number, batch in enumerate(judge.nodes.to(store.device).split(batch_size)):
        keys = Keys(torch.tensor(key_of("validation", number), device=store.device), len(recipe.fanouts))
        nodes.append(store.share(batch))
        observed.append(judge.observe(network, network(recipe.load(store, nodes[-1], keys)), nodes[-1]))
    return _score(judge, nodes, observed, group)


@torch.no_grad()
def judge_exact(
    judges: dict[str, Judge], model: Model, worker: Worker, view: View, spread: Spread
) -> dict[str, Scores]:
    sweep, embeddings = infer_all(worker, model, view)
    first, network = worker.owners.span.start, model.network
    nodes: dict[str, list[Tensor]] = {name: [] for name in judges}
    observed: dict[str, list[Tensor]] = {name: [] for name in judges}
    for rows in list(sweep.chunks(network.dim)) or [slice(0, 0)]:
        spread.add(z := embeddings(rows))
        for name, judge in judges.items():
            low, high = torch.searchsorted(judge.nodes, torch.tensor([first + rows.start, first + rows.stop])).tolist()
            nodes[name].append(here := judge.nodes[low:high].to(z.device))
            observed[name].append(judge.observe(network, z[here - first - rows.start], here))
    return {name: _score(judge, nodes[name], observed[name], worker.group) for name, judge in judges.items()}


def _score(judge: Judge, nodes: list[Tensor], observed: list[Tensor], group: Group) -> Scores:
    order = group.concat(torch.cat(nodes).cpu()).argsort()
    return judge.score(group.concat(torch.cat(observed).cpu())[order].numpy())
