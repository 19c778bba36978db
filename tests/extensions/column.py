"""A new kind of column, which tests/test_extending.py copies to pipeline/encoders/. Its line in `ENCODERS` is:

"round": "pipeline.encoders.column_added:RoundAmountEncoder",
"""

from pipeline.encoders.column_encoder import ColumnEncoder


class RoundAmountEncoder(ColumnEncoder):
    """Says of each column called `amount`, of nodes or of edges, whether its value has no cents."""

    @classmethod
    def choose(cls, table):
        places = [place for place, name in enumerate(table.schema.numbers) if name == "amount"]
        return places or None

    def __init__(self, schema, places):
        super().__init__(schema, places)
        self.names = [f"{schema.numbers[place]} (round)" for place in places]
        self._places = places

    def forward(self, columns):
        amounts = columns.numbers[..., self._places]
        return (amounts == amounts.round()).float()
