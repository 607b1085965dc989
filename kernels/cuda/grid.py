"""How the rows of a batch are shared among blocks."""

import functools

from decoding.kernels.jit import program
from decoding.kernels.protocol import TILE


@functools.lru_cache(maxsize=4096)
def blocks_per_row(rows: int, vocab: int, itemsize: int, multiprocessors: int) -> int:
    """How many blocks share a row's scan: the number with which the last wave ends soonest."""
    rounds = -(-vocab // (TILE * program.THREADS // 32))  # a tile for each warp of a block
    resident = multiprocessors * program.RESIDENT_BLOCKS

    def time(blocks: int) -> float:  # in the time that a block takes for one round
        waves, work = -(-rows * blocks // resident), -(-rounds // blocks) * itemsize / 2
        return waves * (work * (1 if rows * blocks > multiprocessors else 0.6) + 4)

    # Over several waves of whole rows, all blocks would select at once and leave the memory idle.
    # With two blocks to a long row, half of each wave goes straight on to scan.
    least = 2 if rows > 2 * resident and rounds * itemsize >= 64 else 1
    return min(range(least, rounds + 1), key=time)


def workspace_bytes(rows: int, table_width: int) -> int:
    """The size of the kernels' `Workspace` for this many rows."""
    return rows * 2 * (table_width // TILE) * 8
