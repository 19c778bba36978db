"""What a flag may name, and the class that implements it. A class is imported only when it is used."""

import pkgutil
from typing import Any

AGGREGATORS = {
    "mean": "pipeline.nn.mean:MeanLayer",
    "gcn": "pipeline.nn.gcn:GcnLayer",
    "pool": "pipeline.nn.pool:MaxPoolLayer",
    "meanpool": "pipeline.nn.pool:MeanPoolLayer",
    "lstm": "pipeline.nn.lstm:LstmLayer",
    "attention": "pipeline.nn.attention:AttentionLayer",
}
TASKS = {
    "supervised": "pipeline.tasks.label_task:LabelTask",
    "unsupervised": "pipeline.tasks.unsupervised:RandomWalkTask",
    "both": "pipeline.tasks.joint:JointTask",
    "link": "pipeline.tasks.link:LinkPrediction",
}
STORES = {
    "replicated": "pipeline.stores.replicated:ReplicatedStore",
    "partitioned": "pipeline.stores.partitioned:PartitionedStore",
}


def resolve(table: dict[str, str], name: str) -> Any:
    """Imports the class that one of the tables above has under `name`."""
    return pkgutil.resolve_name(table[name])
