"""Reused memory, and the operand that features are gathered into."""

import torch

from pipeline.runtime.memory import empty, reusing_memory
from pipeline.runtime.operand import as_operand, new_operand

CPU = torch.device("cpu")


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    with reusing_memory():
        first = empty(1000, 100)
        address, view = first.data_ptr(), first[5:, :3].detach()
        del first
        second = empty(1000, 100)
        assert second.data_ptr() != address
        del view
        assert empty(990, 100).data_ptr() == address


def test_the_parts_of_an_operand_are_joined_without_a_copy():
    with reusing_memory():
        own, mean = new_operand(5000, [7, 7], CPU)
        own.fill_(2), mean.fill_(3)
        operand = as_operand([own[:5000], mean])
    assert operand.data_ptr() == own.data_ptr()
    assert operand[-1].tolist() == [2] * 7 + [3] * 7 + [1] * 2


def test_any_other_parts_are_copied():
    own, mean = new_operand(4, [3, 3], CPU)
    own.fill_(2), mean.fill_(3)
    lookalike = torch.arange(8.0).repeat(4, 1)
    assert as_operand([mean, own])[0].tolist() == [3, 3, 3, 2, 2, 2, 1, 1]
    assert as_operand([own[:2], mean[:2]]).shape == (2, 8)
    assert as_operand([lookalike[:, :3], lookalike[:, 3:6]])[0].tolist() == [0, 1, 2, 3, 4, 5, 1, 1]
