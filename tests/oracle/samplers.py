"""The oracle's rules for DRY, forced tokens, and all filters but min-p, top-k and top-p.

Of the library it uses only the random number that decides whether XTC acts in a step.
"""

import math

import numpy as np

from decoding.philox import Purpose, uniforms

FLOAT32_MAX = float(np.finfo(np.float32).max)
DEFAULT_DRY_WINDOW = 4096


def ends_with(tokens, suffix):
    return len(suffix) <= len(tokens) and tokens[len(tokens) - len(suffix) :] == list(suffix)


def dry_repeats(params, sequence):
    """For each token that DRY penalises, the length of the longest repeat that it would extend."""
    window = DEFAULT_DRY_WINDOW if params.dry_window is None else params.dry_window
    tokens = sequence[max(len(sequence) - window, 0) :]
    breakers = [
        (start, start + len(word))
        for word in params.dry_breakers
        for start in range(len(tokens))
        if tuple(tokens[start : start + len(word)]) == word
    ]
    after_breaker = tokens[max(breakers, default=(0, 0))[1] :]
    repeats = {}
    for place, token in enumerate(tokens):
        n = 0
        while n < min(place, len(after_breaker)) and tokens[place - 1 - n] == tokens[-1 - n]:
            n += 1
        if n >= params.dry_allowed_length and token >= 0 and (token,) not in params.dry_breakers:
            repeats[token] = max(n, repeats.get(token, 0))
    return repeats


def penalize_dry(z, request):
    params, z = request.params, z.copy()
    multiplier, base = np.float32([params.dry_multiplier, params.dry_base]).tolist()
    most = int(math.log(FLOAT32_MAX, base)) if base > 1 else 0
    for token, n in dry_repeats(params, request.sequence).items() if multiplier else ():
        growth = base ** min(n - params.dry_allowed_length, most)
        z[token] -= np.float32(min(multiplier * growth, FLOAT32_MAX))
    return z


def forced_token(request):
    """The token that the thinking budget leaves, or None if it leaves all."""
    params = request.params
    if params.thinking_budget is None:
        return None
    inside, recent = False, []  # the tokens since the last marker
    for position, token in enumerate(request.sequence):
        recent.append(token)
        in_prompt = position < len(request.prompt)
        if inside and ends_with(recent, params.thinking_end):
            inside, recent = False, []
        elif (in_prompt or not inside) and ends_with(recent, params.thinking_start):
            inside, recent = True, []
    if not inside or len(recent) < params.thinking_budget:
        return None
    end = params.thinking_message + params.thinking_end
    return end[max(n for n in range(len(end)) if ends_with(recent, end[:n]))]


def force(z, request):
    params, sequence = request.params, request.sequence
    only = np.full_like(z, -np.inf)
    last = len(request.output) + 1 >= (params.max_tokens or math.inf)
    if params.forced_eos_token_id and (last or len(sequence) + 1 >= request.max_seq_len):
        only[list(params.forced_eos_token_id)] = 0
    elif params.forced_bos_token_id is not None and len(sequence) <= 1 and not request.output:
        only[params.forced_bos_token_id] = 0
    elif (token := forced_token(request)) is not None:
        only[token] = z[token] if z[token] > -np.inf else 0
    else:
        return z
    return only


def within_n_sigma(z, n, slack):
    z = z.astype(np.float64)
    if n == 0 or z.max() == np.inf:
        return np.ones(len(z), dtype=bool)
    return z >= z.max() - n * z[z > -np.inf].std() * (1 + slack)


def entropy(probs):
    return -(probs[probs > 0] * np.log(probs[probs > 0])).sum()


def temper(probs, request, slack):
    params, left = request.params, np.count_nonzero(probs)
    if left == 1:
        return probs
    least = max(params.temperature - params.dynatemp_range, 0)
    most = params.temperature + params.dynatemp_range
    share = (entropy(probs) / math.log(left)) ** params.dynatemp_exponent
    weights = (probs / probs.max()) ** (1 / max(least + (most - least) * share, 1e-37))
    return np.where(probs > 0, np.maximum(weights, 1e-300), 0)


def keep_top_h(probs, request, slack):
    if request.params.top_h is None:
        return probs
    best = probs[: min(100, np.count_nonzero(probs))]
    terms = best * (np.log1p(best[1:].sum() / best[0]) - np.log(best / best[0]))
    limit = request.params.top_h * (1 + slack) * terms.sum()
    count = len(best) if request.params.top_h == 1 else (np.cumsum(terms) <= limit).sum()
    return np.where(np.arange(len(probs)) < max(count, 1), probs, 0)


def keep_typical(probs, request, slack):
    if request.params.typical_p == 1:
        return probs
    with np.errstate(divide="ignore"):
        distances = np.abs(-np.log(probs) - entropy(probs))
    order = np.argsort(distances, kind="stable")[: np.count_nonzero(probs)]
    short = np.cumsum(probs[order])[:-1] < request.params.typical_p * (1 + slack)
    last = order[short.sum()]
    # Rounding moves the entropy, and with it the far edge of the band, opposite the last token.
    surprising = probs < math.exp(-entropy(probs))
    radius = distances[last] + slack * (surprising != surprising[last])
    return np.where(distances <= radius, probs, 0)


def keep_above(probs, cutoff):
    return np.where(probs >= min(cutoff, probs.max()), probs, 0)


def keep_epsilon(probs, request, slack):
    return keep_above(probs, request.params.epsilon_cutoff * (1 - slack))


def keep_eta(probs, request, slack):
    eta = request.params.eta_cutoff
    return keep_above(probs, min(eta, math.sqrt(eta) * math.exp(-entropy(probs))) * (1 - slack))


def exclude_top_choices(probs, request, slack):
    params = request.params
    if params.xtc_probability == 0 or params.xtc_threshold > 0.5:
        return probs
    if uniforms(params.seed, len(request.output), Purpose.XTC)[0] >= params.xtc_probability:
        return probs
    threshold = params.xtc_threshold * (1 - 1e-6)
    top = np.flatnonzero((probs >= threshold) & (probs > 0))
    return np.where(np.isin(np.arange(len(probs)), top[:-1]), 0, probs)


LATE_FILTERS = [keep_typical, keep_epsilon, keep_eta, exclude_top_choices]
