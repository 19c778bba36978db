"""Column encoders: how each kind of column, of a node or an edge, becomes inputs of the model."""
