"""Shows a judge the embeddings that it needs: sampled after each epoch, and exact at the end. Both are collectives."""

import torch
from torch import Tensor

from pipeline.group import Group
from pipeline.hashing import key_of
from pipeline.inference.exact import infer_all
from pipeline.inference.spread import Spread
from pipeline.model.sage import Sage
from pipeline.model.saved import Model
from pipeline.stores.store import Store
from pipeline.stores.view import View
from pipeline.training.loader import Loaded, Loader
from pipeline.training.objective import Judge
from pipeline.training.runners import make_runner
from pipeline.training.scores import Scores
from pipeline.worker import Worker


class Validation:
    """Scores the network on sampled neighbourhoods. These never change, so only the weights move the score."""

    def __init__(self, judge: Judge, network: Sage, store: Store, group: Group, batch_size: int, capture: bool) -> None:
        self._judge, self._store, self._group = judge, store, group
        self._batches = judge.nodes.to(store.device).split(batch_size)

        def observe(loaded: Loaded) -> Tensor:
            return judge.observe(network, network(loaded.batch), loaded.seeds)

        self._run = make_runner(
            Loader(store, network.recipe(store.max_degree)), observe, group, batch_size if capture else None
        )

    @torch.no_grad()
    def __call__(self) -> Scores:
        nodes, observed = [], []
        for number, batch in enumerate(self._batches):
            nodes.append(self._store.share(batch))
            observed.append(self._run(batch, key_of("validation", number))[: len(nodes[-1])].clone())
        return _score(self._judge, nodes, observed, self._group)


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
