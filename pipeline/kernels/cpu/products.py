"""The CPU kernels for parts of a sparse product. Each row is summed in a dense array, which is then cleared again."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.kernels.cpu.threads import as_array, as_arrays, kernel, run
from pipeline.kernels.plain_products import ProductEntries
from pipeline.runtime.ragged import Ragged

_WORK_PER_ENTRY = 64  # of the left matrix


def _arrays(matrix: Ragged) -> tuple[np.ndarray, ...]:
    return as_arrays(matrix.indptr, matrix.indices.int(), matrix.values)


def top_of_product(left: Ragged, right: Ragged, excluded: Ragged, allowed: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values = torch.zeros(len(left), k)
    columns = torch.full((len(left), k), -1)
    inputs = (_arrays(left), _arrays(right), _arrays(excluded), as_array(allowed))
    run(_top_of_product, len(left), len(left.indices) * _WORK_PER_ENTRY, values.numpy(), columns.numpy(), *inputs)
    return values, columns


@kernel
def _top_of_product(
    start: int, stop: int, values: Any, columns: Any, left: Any, right: Any, excluded: Any, allowed: Any
) -> None:
    left_indptr, left_indices, left_values = left
    right_indptr, right_indices, right_values = right
    excluded_indptr, excluded_indices, _ = excluded
    sums = np.zeros(len(allowed), np.float32)
    touched = np.empty(len(allowed) + 1, np.int32)
    for row in range(start, stop):
        num_touched = 0
        for entry in range(left_indptr[row], left_indptr[row + 1]):
            middle = left_indices[entry]
            factor = left_values[entry]
            for term in range(right_indptr[middle], right_indptr[middle + 1]):
                column = right_indices[term]
                before = sums[column]
                after = before + factor * right_values[term]
                sums[column] = after
                touched[num_touched] = column
                num_touched += (before == 0) & (after != 0)  # a branch here could not be predicted
        for entry in range(excluded_indptr[row], excluded_indptr[row + 1]):
            sums[excluded_indices[entry]] = 0
        for place in range(num_touched):
            column = touched[place]
            if sums[column] > values[row, 0] and allowed[column]:
                _replace_smallest(values[row], columns[row], sums[column], column)
            sums[column] = 0


@kernel
def _replace_smallest(values: Any, columns: Any, value: Any, column: Any) -> None:
    """Puts an entry in place of the root of a min-heap, and sifts it down."""
    place = 0
    while 2 * place + 1 < len(values):
        child = 2 * place + 1
        if child + 1 < len(values) and values[child + 1] < values[child]:
            child += 1
        if values[child] >= value:
            break
        values[place] = values[child]
        columns[place] = columns[child]
        place = child
    values[place] = value
    columns[place] = column


def product_at(left: Ragged, right: Ragged, columns: Tensor, num_columns: int) -> ProductEntries:
    found = ProductEntries(torch.zeros(columns.shape), torch.zeros(columns.shape), torch.full_like(columns, -1))
    inputs = (_arrays(left), _arrays(right), as_array(columns), num_columns)
    run(_product_at, len(left), len(left.indices) * _WORK_PER_ENTRY, as_arrays(*found), *inputs)
    return found


@kernel
def _product_at(start: int, stop: int, found: Any, left: Any, right: Any, columns: Any, num_columns: int) -> None:
    sums, largest_terms, largest_from = found
    left_indptr, left_indices, left_values = left
    right_indptr, right_indices, right_values = right
    places = np.zeros(num_columns, np.int32)  # of each column among the wanted ones, counted from 1
    for row in range(start, stop):
        for place in range(columns.shape[1]):
            places[columns[row, place]] = place + 1
        for entry in range(left_indptr[row], left_indptr[row + 1]):
            middle = left_indices[entry]
            for term in range(right_indptr[middle], right_indptr[middle + 1]):
                place = places[right_indices[term]] - 1
                if place < 0:
                    continue
                value = left_values[entry] * right_values[term]
                sums[row, place] += value
                if value >= largest_terms[row, place]:
                    largest_terms[row, place] = value
                    largest_from[row, place] = middle
        for place in range(columns.shape[1]):  # a column that is wanted twice was summed in its last place
            last = places[columns[row, place]] - 1
            sums[row, place] = sums[row, last]
            largest_terms[row, place] = largest_terms[row, last]
            largest_from[row, place] = largest_from[row, last]
        for place in range(columns.shape[1]):
            places[columns[row, place]] = 0
