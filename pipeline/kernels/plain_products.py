"""Parts of the product of two sparse matrices, in plain torch. They run on the host, and `cpu` has faster ones.

Shapes: B rows of the left matrix, N columns of the right one, C the entries that are wanted of each row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.runtime.ragged import Ragged, places_in_rows


class ProductEntries(NamedTuple):
    """Some entries [B, C] of a product, each a sum of positive terms."""

    sums: Tensor
    largest_terms: Tensor
    largest_from: Tensor  # the column of the left matrix that gave that term, or -1 if there is none


def top_of_product(left: Ragged, right: Ragged, excluded: Ragged, allowed: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the values and the columns [B, k] of each row's largest entries, in any order, padded with 0 and -1.

    Args:
        left: B rows of positive values.
        right: Positive values, in a row for each column of `left`.
        excluded: For each of the B rows, the columns that are left out.
        allowed: [N] booleans, false for the columns that are left out of all rows.
        k: How many entries each row gets.
    """
    keys, terms, _ = _terms(left, right)
    keys, entry_of_term = keys.unique(return_inverse=True)
    sums = torch.zeros(len(keys)).index_add_(0, entry_of_term, terms)
    columns = keys.int().long()
    is_kept = allowed[columns] & ~torch.isin(keys, excluded.keys())
    best = Ragged.from_keys(keys[is_kept], len(left), sums[is_kept]).largest(k)
    rows = best.rows()
    places = places_in_rows(best.counts())
    top_values = torch.zeros(len(left), k).index_put_((rows, places), best.values)
    top_columns = torch.full((len(left), k), -1).index_put_((rows, places), best.indices.long())
    return top_values, top_columns


def product_at(left: Ragged, right: Ragged, columns: Tensor, num_columns: int) -> ProductEntries:
    """Returns the entries of `left @ right` in some `columns` [B, C] of each row, all below `num_columns`."""
    keys, terms, sources = _terms(left, right)
    wanted = torch.arange(len(left))[:, None] << 32 | columns
    keys, entries = torch.cat([keys, wanted.flatten()]).unique(return_inverse=True)
    entry_of_term, entry_of_wanted = entries.split([len(terms), wanted.numel()])
    sums = torch.zeros(len(keys)).index_add_(0, entry_of_term, terms)
    largest = torch.zeros(len(keys)).scatter_reduce_(0, entry_of_term, terms, "amax")
    is_largest = terms == largest[entry_of_term]
    largest_from = torch.full_like(keys, -1).scatter_reduce_(0, entry_of_term[is_largest], sources[is_largest], "amax")
    return ProductEntries(*(values[entry_of_wanted].view_as(wanted) for values in (sums, largest, largest_from)))


def _terms(left: Ragged, right: Ragged) -> tuple[Tensor, Tensor, Tensor]:
    """Returns every term of the product: its `row << 32 | column`, its value, and the column of `left` that it has."""
    middle = left.indices.long()
    reached = right.take(middle)
    entries = reached.rows()
    return left.rows()[entries] << 32 | reached.indices, left.values[entries] * reached.values, middle[entries]
