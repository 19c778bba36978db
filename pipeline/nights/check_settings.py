"""The settings of a night's checks: one limit for each."""

from partitioning.io import Settings, setting


class CheckSettings(Settings):
    """The limit of each check. Unless it is given, one that says "learnt" follows the root's own history."""

    max_not_once: int = setting("Nodes that are missing or repeated.", default=0, low=0)
    max_not_finite: int = setting("Embeddings with a value that is not finite.", default=0, low=0)
    min_spread: float = setting("Below this they have collapsed; 1 is the most.", default=0.001, low=0)
    max_node_change: float = setting("Share by which the node count may change.", default=0.25, low=0)
    max_edge_change: float = setting("Share by which the edge count may change.", default=0.25, low=0)
    max_feature_shift: float = setting(
        "Against training; 1 is a standard deviation, or a factor of two.", default=0.5, low=0
    )
    max_edge_feature_shift: float = setting("The same, for the edges' features.", default=0.5, low=0)
    max_missing_days: int = setting(
        "Days by which the export may be late, apart from those that usually have no rows.", default=0, low=0
    )
    max_new_rows_change: float = setting(
        "Doublings or halvings of a new day's number of timed edges, against earlier days.", default=0.6, low=0
    )
    max_new_rows_shift: float = setting(
        "The features of new edges; 1 is about a factor of two, or half of the rows.", default=0.5, low=0
    )
    max_new_nodes_shift: float = setting("The same, for the features of new nodes.", default=0.5, low=0)
    max_column_change: float = setting(
        "Change in a feature of the same nodes; 1 is as if it were shuffled; learnt.", default=0.4, low=0
    )
    max_drift: float = setting("Mean cosine distance from last night's vectors; learnt.", default=0.15, low=0)
    max_model_drift: float = setting("The same, on a night with a new model.", default=0.5, low=0)
    max_edge_turnover: float = setting("Share of the edges that are replaced by others; learnt.", default=0.3, low=0)
    max_degree_change: float = setting("Share of the edges that move to other nodes; learnt.", default=0.3, low=0)
    max_likeness_change: float = setting(
        "Relative change in how alike neighbours' features are; learnt.", default=0.5, low=0
    )
    max_score_shift: float = setting(
        "Distance between two nights' distributions of predictions, up to 1; learnt.", default=0.3, low=0
    )
    max_flagged_change: float = setting(
        "Doublings or halvings of the share that is predicted positive; learnt.", default=2, low=0
    )
