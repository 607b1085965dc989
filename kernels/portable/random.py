"""The random numbers of `decoding.philox` in torch: the counterpart of random.cuh."""

import torch
from torch import Tensor

from decoding.kernels.portable.masses import WHOLE
from decoding.kernels.rows import on_host
from decoding.philox import KEY_STEPS, MULTIPLIERS, ROUNDS, Purpose, philox, signed, split_seed

Draws = tuple[Purpose, range]
"""A purpose, and the numbers of some of its attempts."""

ONCE = range(1)

_FEW = 24  # so many are quicker in Python


def _pair(first: int, second: int, device: torch.device) -> Tensor:
    """`[2, 1, 1]`, made with no copy from the host."""
    return torch.arange(first, 2 * second - first, second - first, device=device).view(2, 1, 1)


def _halves(words: Tensor) -> tuple[Tensor, ...]:
    """int32 views of the low and the high halves of int64 words."""
    return words.unsqueeze(-1).view(torch.int32).unbind(-1)


def bits(seeds: Tensor, positions: Tensor, *draws: Draws) -> Tensor:
    """int64 `[2, n, m]`: the two numbers of `philox` for each row, and each of the m attempts.

    Its time goes into launches, so both lanes of a round share each of three operations.
    """
    device, shape = seeds.device, (len(seeds), sum(len(attempts) for _, attempts in draws))
    # The words (a, c) are multiplied, and (b, d) wait a round.
    state = torch.zeros(2, 2, *shape, dtype=torch.int64, device=device)
    wide, (words, waiting), start = state[0], _halves(state)[0], 0
    words[0].copy_(positions[:, None])
    if positions.dtype is torch.int64:
        waiting[0].copy_(positions[:, None] >> 32)
    for purpose, attempts in draws:
        columns, start = slice(start, start + len(attempts)), start + len(attempts)
        if purpose:
            words[1, :, columns].fill_(int(purpose))
        if attempts != ONCE:
            waiting[1, :, columns].copy_(torch.arange(attempts.start, attempts.stop, device=device))
    rounds = torch.arange(ROUNDS, device=device).view(-1, 1, 1, 1)
    key = seeds[:, None].view(torch.int32).T[:, :, None]
    keys = _halves(rounds * _pair(*KEY_STEPS, device) + key)[0]
    # Each round's products are written twice, so that the middle two are the lanes exchanged.
    products = torch.empty(ROUNDS, 2, 2, *shape, dtype=torch.int64, device=device)
    multipliers = _pair(*MULTIPLIERS, device).expand(2, 2, 1, 1)
    exchanged = products.flatten(1, 2)[:, 1:3]
    for product, low, high, key in zip(products, *_halves(exchanged), keys, strict=True):
        torch.mul(wide, multipliers, out=product)
        torch.bitwise_xor(high, waiting, out=words).bitwise_xor_(key)
        waiting = low
    _halves(exchanged[-1])[1].copy_(words)
    return exchanged[-1]


def shares(seeds: Tensor, positions: Tensor, *draws: Draws) -> Tensor:
    """`bits` as shares: uniform from 0 to below `WHOLE`."""
    if on_host(seeds) and len(seeds) * sum(len(attempts) for _, attempts in draws) <= _FEW:
        pairs = [
            [host_shares(*row, purpose, i) for purpose, attempts in draws for i in attempts]
            for row in zip(seeds.tolist(), positions.tolist(), strict=True)
        ]
        return torch.tensor(pairs, dtype=torch.int64, device="cpu").permute(2, 0, 1)
    return (bits(seeds, positions, *draws) >> 2).bitwise_and_(WHOLE - 1)


def host_shares(seed: int, position: int, purpose: Purpose, attempt: int) -> tuple[int, int]:
    first, second = philox(seed, position, purpose, attempt)
    return first >> 2, second >> 2


def split_seeds(seed: Tensor) -> Tensor:
    """Stream i of `seed[i]`, as `split_seed` gives it."""
    if on_host(seed) and len(seed) <= _FEW:
        streams = [signed(split_seed(each, i)) for i, each in enumerate(seed.tolist())]
        return torch.tensor(streams, dtype=torch.int64, device="cpu")
    numbers = torch.arange(len(seed), dtype=torch.int32, device=seed.device)
    return torch.cat((seed[:1], bits(seed, numbers, (Purpose.SPLIT, ONCE))[0, 1:, 0]))
