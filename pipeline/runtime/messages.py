"""Messages of any length between all workers, usually in a single all-to-all.

An all-to-all must know each message's size beforehand, and sending the sizes first would take another collective. So a
message travels in an *envelope*, whose capacity both ends derive from their earlier messages on the same topic. Only
if some message does not fit does a second all-to-all carry the rest.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from pipeline.runtime.process_group import ProcessGroup

_HEADER_BYTES = 16  # two int64: the message's length, and whether any message of its sender overflows
# An envelope's capacity beyond the longest message so far.
_SPARE_FRACTION = 0.25
_SPARE_BYTES = 256


class Messenger:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._capacities: dict[Hashable, Tensor] = {}  # by topic: [2, workers] bytes, to each worker and from each

    def exchange(self, messages: list[Tensor], topic: Hashable) -> list[Tensor]:
        """Sends a message to each worker, and returns the one from each. A collective.

        Args:
            messages: By rank, as uint8 tensors in host memory.
            topic: Names calls whose messages have similar lengths. With None, nothing is remembered.
        """
        group = self._group
        capacities = self._capacities.get(topic, torch.zeros(2, group.size, dtype=torch.int64))
        send_capacities, receive_capacities = capacities
        send_sizes, receive_sizes = (capacities + _HEADER_BYTES).tolist()
        send_lengths = torch.tensor([len(message) for message in messages])
        overflows = (send_lengths > send_capacities).any()
        headers = torch.stack([send_lengths, overflows.long().expand_as(send_lengths)], 1)

        outgoing = torch.zeros(sum(send_sizes), dtype=torch.uint8)
        for envelope, header, message in zip(outgoing.split(send_sizes), headers, messages, strict=True):
            content = torch.cat([as_bytes(header), message[: len(envelope) - _HEADER_BYTES]])
            envelope[: len(content)] = content
        envelopes = group.all_to_all(outgoing, send_sizes, receive_sizes).split(receive_sizes)

        received_headers = torch.cat([envelope[:_HEADER_BYTES] for envelope in envelopes]).view(torch.int64)
        receive_lengths, sender_overflows = received_headers.view(-1, 2).T
        received = [
            envelope[_HEADER_BYTES:][:length]
            for envelope, length in zip(envelopes, receive_lengths.tolist(), strict=True)
        ]
        if sender_overflows.any():  # every worker has every sender's flag, so they all agree on this
            tails = [message[capacity:] for message, capacity in zip(messages, send_capacities.tolist(), strict=True)]
            tail_sizes = (receive_lengths - receive_capacities).clamp(min=0).tolist()
            received_tails = group.all_to_all(torch.cat(tails), list(map(len, tails)), tail_sizes).split(tail_sizes)
            received = [torch.cat([head, tail]) for head, tail in zip(received, received_tails, strict=True)]

        if topic is not None:
            needed = torch.stack([send_lengths, receive_lengths]) * (1 + _SPARE_FRACTION) + _SPARE_BYTES
            self._capacities[topic] = capacities.maximum(needed.long())
        return received


def as_bytes(tensor: Tensor) -> Tensor:
    """Returns a tensor's bytes as a vector, which is a view if the tensor is contiguous."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.flatten().contiguous().view(torch.uint8)
