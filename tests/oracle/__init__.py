"""What a decoding step computes, written for reading. It shares no rule with the library.

A row passes through three lists of rules: `edits` change logits, `MASKS` name banned ids, and
`filters` thin out the ranked probabilities. A new sampler is one function in one of those lists.
Edits are defined in float32, so that the same values tie; all that follows is float64.
"""

import copy
import functools
import math

import numpy as np

from tests.oracle.samplers import (
    LATE_FILTERS,
    ends_with,
    force,
    keep_top_h,
    penalize_dry,
    temper,
    within_n_sigma,
)

NONE, END_ID, STOP_WORD, LENGTH, ERROR = range(5)

# A token whose preceding mass equals top-p to within this share is not kept.
ROUNDING = 1e-6


def add_bias(z, request):
    bias = np.zeros_like(z)
    for token, value in (request.params.logit_bias or {}).items():
        bias[token] = value
    for word, value in dict(request.params.sequence_bias).items():
        if ends_with(request.sequence, word[:-1]):
            bias[word[-1]] += value
    if request.params.embedding_bias is not None:
        bias += np.float32(request.params.embedding_bias)
    return np.where(bias == -np.inf, bias, z + bias)


def count_tokens(history, request, vocab):
    if (window := request.params.penalty_window) is not None:
        history = history[max(len(history) - window, 0) :]
    return np.bincount([token for token in history if token >= 0], minlength=vocab)


def penalize_repetition(z, request):
    penalty = np.float32(request.params.repetition_penalty)
    history = request.output if request.params.repetition_scope == "output" else request.sequence
    seen = count_tokens(history, request, len(z)) > 0
    return np.where(seen, np.where(z < 0, z * penalty, z / penalty), z)


def penalize_counts(z, request):
    params = request.params
    history = request.sequence if params.penalize_prompt else request.output
    counts = count_tokens(history, request, len(z)).astype(np.float32)
    presence, frequency = np.float32([params.presence_penalty, params.frequency_penalty])
    return np.where(counts > 0, z - presence - frequency * counts, z)


def edits(params):
    penalties = [add_bias, penalize_repetition, penalize_counts]
    return [*(penalties[::-1] if params.reverse_penalties else penalties), penalize_dry]


def early_end_ids(request, vocab):
    params = request.params
    return params.end_ids + params.min_tokens_ids if len(request.output) < params.min_tokens else ()


def first_step_ids(request, vocab):
    params = request.params
    forced = params.forced_bos_token_id is not None and len(request.prompt) <= 1
    return params.begin_suppress_tokens if len(request.output) == forced else ()


def bad_word_endings(request, vocab):
    history = request.output if request.params.bad_words_scope == "output" else request.sequence
    return [word[-1] for word in request.params.bad_words if ends_with(history, word[:-1])]


def ngram_endings(request, vocab):
    n, tokens = request.params.no_repeat_ngram_size, request.sequence
    ngrams = [tokens[start : start + n] for start in range(len(tokens) - n + 1)] if n else []
    return [ngram[-1] for ngram in ngrams if ngram[-1] >= 0 and ends_with(tokens, ngram[:-1])]


def unlisted_ids(request, vocab):
    allowed = request.params.allowed_ids
    return () if allowed is None else set(range(vocab)) - set(allowed)


MASKS = [early_end_ids, first_step_ids, bad_word_endings, ngram_endings, unlisted_ids]


def unpack_bitmask(words, vocab):
    """One bool per id. Ids beyond the mask's width are not allowed."""
    ids = np.arange(min(vocab, 32 * len(words)))
    allowed = np.zeros(vocab, dtype=bool)
    allowed[ids] = (np.asarray(words, dtype=np.int64)[ids // 32] >> (ids % 32)) & 1
    return allowed


# A filter takes probabilities that sum to 1, best first, and returns the weights that it leaves.
# `slack` moves its threshold by that share: it keeps more above 0, and less below.


def keep_min_p(probs, request, slack):
    floor = min(request.params.min_p * (1 - slack), 1) * probs.max()
    return np.where(probs >= floor, probs, 0)


def keep_top_k(probs, request, slack):
    k = request.params.top_k
    return np.where(np.cumsum(probs > 0) <= k, probs, 0) if 0 < k < len(probs) else probs


def keep_top_p(probs, request, slack):
    if request.top_p in (0, 1):
        return probs
    p = request.top_p * (1 + slack)
    before = np.cumsum(probs) - probs
    weights = np.minimum(probs, p - before) if request.params.top_p_mode == "clipped" else probs
    return np.where(before < p * (1 - ROUNDING), weights, 0)


def filters(params):
    cuts = [keep_top_p, keep_top_k] if params.top_p_joint else [keep_top_k, keep_top_p]
    cuts = [*cuts, keep_min_p] if params.min_p_last else [keep_min_p, *cuts]
    rules = [keep_top_h, *cuts, *LATE_FILTERS]
    if params.temperature_last:
        return [*rules, temper]
    return [temper, *rules] if params.dynatemp_range else rules


def first_temperature(params):
    """The temperature that comes before every filter."""
    return 1.0 if params.temperature_last or params.dynatemp_range else params.temperature or 1.0


def rank(values):
    """All ids, by falling value; ties go to the lower id."""
    return _ranked(np.asarray(values, dtype=np.float64).tobytes()).copy()


@functools.lru_cache(maxsize=4)  # a check asks about the same row several times
def _ranked(row):
    return np.argsort(-np.frombuffer(row), kind="stable")


def log_softmax(z, temperature=1.0):
    z = np.asarray(z, dtype=np.float64)
    if z.max() == np.inf:
        return np.where(np.arange(len(z)) == z.argmax(), 0.0, -np.inf)
    with np.errstate(over="ignore"):
        z = (z - z.max()) / temperature
    return z - np.log(np.exp(z).sum())


class Request:
    """One request. A row of `logits` is a 1-D array of exactly the vocabulary's length."""

    users_edits = ()  # a subclass lists the rules of a test's own layers

    def __init__(self, params, prompt=(), output=(), cum_log_prob=0.0, max_seq_len=8192):
        self.params, self.prompt, self.max_seq_len = params, list(prompt), max_seq_len
        self.output, self.reason = [], LENGTH if params.max_tokens == 0 else NONE
        self.sums = [0.0]  # sums[n] is the log-prob of the first n tokens, or NaN if unknown
        self.append(output)
        self.sums = [0.0] + [math.nan] * len(self.output)
        self.sums[-1] = cum_log_prob

    @property
    def sequence(self):
        """A placeholder is -1 in the prompt, and here a negative number that equals no other."""
        return [-1 - i if t < 0 else t for i, t in enumerate(self.prompt)] + self.output

    @property
    def scored(self):
        return self.params.logprobs is not None

    @property
    def top_p(self):
        """The p of the next draw, after the decay of every token so far."""
        params = self.params
        p = params.top_p
        for token in self.output if params.top_p_decay < 1 else ():
            decayed = max(p * params.top_p_decay, min(p, params.top_p_min))
            p = params.top_p if token == params.top_p_reset_id else decayed
        return p

    def append(self, tokens, log_prob=0.0):
        """Add tokens, up to the first that finishes the request."""
        for token in tokens:
            if self.reason == NONE:
                self.output.append(token)
                self.sums.append(self.sums[-1] + (log_prob if self.scored else 0))
                self.reason = self._finish_reason()

    def rewind(self, n):
        if n > len(self.output):
            self.reason = ERROR
        elif n > 0:
            has_no_sum = not self.scored and self.sums[-1] == 0
            del self.output[-n:], self.sums[-n:]
            if has_no_sum:
                self.sums[-1] = 0.0
            self.reason = NONE

    def fork(self, seed=None):
        fork = copy.deepcopy(self)
        if seed is not None:
            fork.params = self.params.model_copy(update={"seed": seed})
        return fork

    def update(self, params):
        if self.scored and params.logprobs is None:
            self.sums[1:-1] = [math.nan] * (len(self.sums) - 2)
        self.params = params
        if self.reason == NONE and self._is_full():
            self.reason = LENGTH

    def _is_full(self):
        most = math.inf if self.params.max_tokens is None else self.params.max_tokens
        return len(self.output) >= min(most, self.max_seq_len - len(self.prompt))

    def _finish_reason(self):
        params, output = self.params, self.output
        if output[-1] in params.end_ids:
            return END_ID
        if len(output) > params.min_tokens and any(ends_with(output, w) for w in params.stop_words):
            return STOP_WORD
        return LENGTH if self._is_full() else NONE

    def edited(self, logits, bitmask=None):
        """The float32 logits after bias, penalties and masks."""
        z = np.array(logits, dtype=np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for edit in [*edits(self.params), *self.users_edits]:
                z = edit(z, self)
        for mask in MASKS:
            z[list(mask(self, len(z)))] = -np.inf
        if bitmask is not None:
            z[~unpack_bitmask(bitmask, len(z))] = -np.inf
        return force(z, self)

    def fails(self, logits, bitmask=None):
        return bool(np.isnan(logits).any() or self.edited(logits, bitmask).max() == -np.inf)

    def distribution(self, logits, bitmask=None, slack=0.0):
        """The probability with which each id is drawn."""
        params, z = self.params, self.edited(logits, bitmask)
        ids, result = rank(z), np.zeros(len(z))
        cold = params.temperature == params.dynatemp_range == 0
        if params.temperature_last and (params.typical_p < 1 or params.xtc_probability):
            cold = False  # those filters come first, and may remove the best token
        if cold or (params.top_p == 0 and params.top_k <= 0):
            result[ids[0]] = 1
            return result
        z[~within_n_sigma(z, params.top_n_sigma, slack)] = -np.inf
        probs = np.exp(log_softmax(z, first_temperature(params)))[ids]
        if params.dynatemp_range and z.max() < np.inf:  # it counts tokens, however unlikely
            probs = np.maximum(probs, 1e-300 * (z[ids] > -np.inf))
        for keep in filters(params):
            weights = keep(probs, self, slack)
            probs = weights / weights.sum()
        result[ids] = probs
        return result

    def log_probs(self, logits, bitmask=None, slack=0.0):
        """The log-prob of each id, in the request's mode."""
        if self.params.logprobs_mode == "raw":
            return log_softmax(logits)
        if self.params.logprobs_mode == "processed":
            return log_softmax(self.edited(logits, bitmask), first_temperature(self.params))
        with np.errstate(divide="ignore"):
            return np.log(self.distribution(logits, bitmask, slack))
