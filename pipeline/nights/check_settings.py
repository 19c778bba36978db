"""The settings of a night's checks: one limit for each."""

from partitioning.io import Settings, setting


class CheckSettings(Settings):
    """The limit of each check. Unless it is given, one that says "learnt" follows the root's own history."""

    max_not_once: int = setting("How many nodes may be missing from the output, or duplicated in it.", default=0, low=0)
    max_not_finite: int = setting("How many embeddings may contain NaN or infinity.", default=0, low=0)
    min_spread: float = setting(
        "Lowest allowed mean squared distance of the embeddings from their centre, from 0 to 1. Near 0, all "
        "embeddings are the same.",
        default=0.001,
        low=0,
    )
    max_node_change: float = setting(
        "Fraction by which the number of nodes may differ from the previous night's.", default=0.25, low=0
    )
    max_edge_change: float = setting(
        "Fraction by which the number of edges may differ from the previous night's.", default=0.25, low=0
    )
    max_feature_shift: float = setting(
        "How far a node feature may shift from the training data. 1 is one standard deviation, or a factor of two.",
        default=0.5,
        low=0,
    )
    max_edge_feature_shift: float = setting("As --max-feature-shift, for edge features.", default=0.5, low=0)
    max_missing_days: int = setting(
        "How many days late the data may be. Days that usually have no rows do not count.", default=0, low=0
    )
    max_new_rows_change: float = setting(
        "How far a new day's number of edges may differ from earlier days', if edges have times. 1 is double or half, "
        "and 2 is four times or a quarter.",
        default=0.6,
        low=0,
    )
    max_new_rows_shift: float = setting(
        "How far the features of new edges may shift from those of earlier edges. 1 is about a factor of two, or half "
        "of the rows turning zero or missing.",
        default=0.5,
        low=0,
    )
    max_new_nodes_shift: float = setting("As --max-new-rows-shift, for the features of new nodes.", default=0.5, low=0)
    max_column_change: float = setting(
        "How much a feature may change for the same nodes since the previous night. 1 is as if the column were "
        "shuffled. The default adapts to your data.",
        default=0.4,
        low=0,
    )
    max_drift: float = setting(
        "Highest allowed mean cosine distance from the previous night's embeddings. The default adapts to your data.",
        default=0.15,
        low=0,
    )
    max_model_drift: float = setting(
        "As --max-drift, for the first night of a new model. This default does not adapt.", default=0.5, low=0
    )
    max_edge_turnover: float = setting(
        "Fraction of the edges that may be replaced by others since the previous night. The default adapts to your "
        "data.",
        default=0.3,
        low=0,
    )
    max_degree_change: float = setting(
        "Fraction of the edges that may move to other nodes, judged by the nodes' degrees. The default adapts to your "
        "data.",
        default=0.3,
        low=0,
    )
    max_likeness_change: float = setting(
        "Highest allowed relative change in how similar the features of neighbouring nodes are. The default adapts to "
        "your data.",
        default=0.5,
        low=0,
    )
    max_score_shift: float = setting(
        "Highest allowed distance, from 0 to 1, between the distributions of tonight's and the previous night's "
        "predictions. The default adapts to your data.",
        default=0.3,
        low=0,
    )
    max_flagged_change: float = setting(
        "How far the fraction that is predicted positive may differ from the previous night's. 1 is double or half, "
        "and 2 is four times or a quarter. The default adapts to your data.",
        default=2,
        low=0,
    )
