"""Compares all the substrings of a text at once, in time that does not follow their length.

A substring of 2n tokens is a pair of two of n. So if those have ranks, one sort of the pairs ranks
the longer ones, and a few sorts reach any length.
"""

import torch
from torch import Tensor

from decoding.kernels.rows import bound, may

_STEPS = 4  # comparisons at one length that cost less than a sort for the next


def _ranks(keys: Tensor) -> Tensor:
    """For each key, how many distinct ones of its row are smaller."""
    ordered, order = keys.sort(1)
    rises = (ordered != ordered.roll(1, 1)).cumsum(1)
    return torch.empty_like(keys).scatter_(1, order, rises - rises[:, :1])


def repeats(text: Tensor, most: Tensor, limit: int) -> Tensor:
    """At each place of `text` `[n, m]` but 0: how many tokens from there on equal the first ones.

    They are counted up to `most` `[n, 1]` <= `limit`. A negative token equals no other.
    """
    text = torch.nn.functional.pad(text.long(), (0, 1), value=-1)
    width = text.shape[1]
    places = torch.arange(width, device=text.device)
    levels, reach = [torch.where(text < 0, -1 - places, text)], bound(most, min(limit, width))
    while _STEPS * (span := 1 << len(levels) - 1) < reach and may(
        levels[-1][:, 1:] == levels[-1][:, :1]
    ):
        levels.append(_ranks((levels[-1] << 32) + levels[-1].roll(-span, 1)))
    # Place 0 would equal itself for ever, so it looks at the end, which equals nothing.
    starts, runs = places.masked_fill(places == 0, width - 1), torch.zeros_like(text)
    top = len(levels) - 1
    for level in (*[top] * min(_STEPS, reach), *reversed(range(top))):
        ranks = levels[level]
        runs += (ranks.gather(1, starts + runs) == ranks.gather(1, runs)).long() << level
    return runs[:, :-1].minimum(most)


def begins_a_word(text: Tensor, tokens: Tensor, left: Tensor, first: Tensor) -> Tensor:
    """Whether some word stands at each place of `text` `[n, m]`.

    The words lie end to end in `tokens` `[n, w]`. `first` marks where each begins, and `left`
    counts the tokens from each to its word's end. In a dictionary, all that begins with a word lies
    between the word followed by the least letter, and the word followed by the greatest.
    """
    length, width = text.shape[1], tokens.shape[1]
    ranks, size = _ranks(torch.cat((text, tokens, tokens), 1)), length + 2 * width
    places = torch.arange(size, device=text.device)
    rest = torch.cat(((length - places[:length]).expand_as(text), left, left), 1)
    beyond = torch.where(places < length + width, -1, size)
    for level in range((bound(left * first, width) - 1).bit_length()):
        following = torch.where(rest > 1 << level, ranks.roll(-(1 << level), 1), beyond)
        ranks = _ranks((ranks << 32) + following)
    own, low, high = ranks.split((length, width, width), 1)
    edges = ranks.new_zeros(len(ranks), size + 1)
    edges.scatter_add_(1, low, first.long()).scatter_add_(1, high + 1, -first.long())
    return edges.cumsum(1).gather(1, own) > 0
