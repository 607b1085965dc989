"""The counter-based random numbers of every draw: Philox 4x32-10.

A number depends on the seed, the token's position in the output and the purpose of the draw, and
on nothing else. `kernels/random.cuh` computes the same on the GPU.
"""

from enum import IntEnum

ROUNDS, MULTIPLIERS, KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)

_WORD = 0xFFFFFFFF


class Purpose(IntEnum):
    """Each purpose is an independent stream of a seed."""

    DRAW = 0
    SPLIT = 1
    XTC = 2
    ACCEPT_DRAFT = 3
    RESIDUAL = 4
    TOP_P_ATTEMPT = 5


def philox(seed: int, position: int, purpose: int, attempt: int = 0) -> tuple[int, int]:
    """Return two random 64-bit numbers."""
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    a, b, c, d = position & _WORD, (position >> 32) & _WORD, int(purpose), attempt
    (times0, times1), (step0, step1) = MULTIPLIERS, KEY_STEPS
    for _ in range(ROUNDS):
        first, second = times0 * a, times1 * c
        a, b, c, d = (
            (second >> 32) ^ b ^ key0,
            second & _WORD,
            (first >> 32) ^ d ^ key1,
            first & _WORD,
        )
        key0, key1 = (key0 + step0) & _WORD, (key1 + step1) & _WORD
    return a << 32 | b, c << 32 | d


def uniforms(seed: int, position: int, purpose: int, attempt: int = 0) -> tuple[float, float]:
    """Return two numbers in [0, 1) with 53 random bits each."""
    first, second = philox(seed, position, purpose, attempt)
    return (first >> 11) * 2.0**-53, (second >> 11) * 2.0**-53


def split_seed(seed: int, index: int) -> int:
    """Return the seed of stream `index` of `seed`. Stream 0 is the seed itself."""
    return philox(seed, index, Purpose.SPLIT)[0] if index else seed


def signed(seed: int) -> int:
    """Return the int64 that holds the same 64 bits."""
    return seed - (1 << 64) if seed >= 1 << 63 else seed
