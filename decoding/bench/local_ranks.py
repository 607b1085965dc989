"""Several ranks as threads of one process, to measure and test shards on a single device."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class LocalRanks:
    """Implements `Ranks`, as a `process_group`. On a GPU, all threads must use the same stream."""

    def __init__(self, rank: int, board: list[Tensor], barrier: threading.Barrier) -> None:
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier
        self.sent: list[int] = []
        """The bytes that this rank has put into each collective."""
        self.received: list[Tensor] = []
        """What each has given back."""
        self.replayed: int | None = None
        """If set, collectives need no other rank: they give `received` again, from this place."""

    def _exchange(self, mine: Tensor, join: Callable[[Tensor], Tensor]) -> Tensor:
        if self.replayed is not None:
            self.replayed += 1
            return self.received[self.replayed - 1]
        self._board[self.rank] = mine
        self._barrier.wait()
        self.sent.append(mine.nbytes)
        self.received.append(join(torch.stack(self._board)))
        self._barrier.wait()
        return self.received[-1]

    def gather(self, mine: Tensor, everyone: Tensor) -> None:
        everyone.copy_(self._exchange(mine, torch.flatten))

    def add(self, integers: Tensor) -> None:
        integers.copy_(self._exchange(integers, lambda each: each.sum(0, dtype=each.dtype)))

    def forget(self) -> None:
        self.sent.clear()
        self.received.clear()


def run_ranks(size: int, work: Callable[[LocalRanks], Result]) -> list[Result]:
    """Call `work` for each rank, all at once."""
    board, barrier = [torch.empty(0)] * size, threading.Barrier(size, timeout=300)

    def run(rank: int) -> Result:
        try:
            return work(LocalRanks(rank, board, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    errors = [error for future in futures if (error := future.exception())]
    if errors:  # the cause first, not the barriers that it broke
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]
