"""Text tables. Arrow parses their rows, and Python's `csv` their first lines. We only tell them the layout."""

from partitioning.tables.text.fragment import TextFragment, text_fragment
from partitioning.tables.text.sniffing import read_dialect, share_header
