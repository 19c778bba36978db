"""The model: the GraphSAGE stack, one file for each aggregator, and its inputs from edges, labels and id vectors."""
