import torch

from pipeline.runtime.exchange import Addressed, Exchange
from pipeline.runtime.process_group import ProcessGroup
from tests.worker_group import on_worker_group


def ask_and_check():
    """Tables of any size, so that some overflow their envelopes, and columns whose widths misalign one another."""
    exchange, rank = Exchange(group := ProcessGroup()), group.rank
    random = torch.Generator().manual_seed(rank)

    def serve(first, second):
        return [[first[0] + rank, first[1].double().sum(1)], [second[0].half()[:, None].expand(-1, 3) * rank]]

    for most in (1, 50, 50, 5000, 3, 1, 9000):
        sizes = torch.randint(most, (2,), generator=random).tolist()
        ranks, others = (torch.randint(group.size, (size,), generator=random) for size in sizes)
        small, wide, numbers = (
            torch.randint(99, shape, generator=random) for shape in (sizes[:1], (sizes[0], 5), sizes[1:])
        )
        questions = [Addressed(ranks, [small.to(torch.uint8), wide.float()]), Addressed(others, [numbers])]
        expected = [[(small + ranks).to(torch.uint8), wide.sum(1).double()], [(numbers * others).half().repeat(3, 1).T]]
        torch.testing.assert_close(exchange.request(questions, serve, "topic"), expected, rtol=0, atol=0)
    return exchange.send(Addressed(torch.tensor([2, 0, 2]), [10 * rank + torch.arange(3)]))[0].tolist()


def test_each_row_gets_the_reply_of_the_worker_that_it_was_addressed_to():
    with on_worker_group(3) as group:
        assert group.run(ask_and_check) == [[1, 11, 21], [], [0, 2, 10, 12, 20, 22]]
