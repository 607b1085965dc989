"""Beam search in float64, written for reading: every continuation of every beam is sorted."""

import copy
import math

import numpy as np
from scipy.special import log_softmax

from tests import oracle


def search(params, prompt, model, max_seq_len=8192):
    """All finished sequences as (tokens, score, sum, reason), best first, and the steps taken.

    `model(sequence)` gives the logits that follow a sequence, prompt included.
    """
    width = params.beam_width
    beams, finished = [(0.0, oracle.Request(params, prompt, max_seq_len=max_seq_len))], []
    for step in range(1, max_seq_len):
        candidates = []
        for rank, (total, beam) in enumerate(beams):
            z = beam.edited(log_softmax(model([*prompt, *beam.output])), None)
            if params.renormalize_logits and z.max() > -math.inf:
                z = log_softmax(z)
            sums = total + z
            bonus = params.beam_diversity_rate * rank
            candidates += [(-(s + bonus), rank, t, s) for t, s in enumerate(sums) if s > -math.inf]
        parents, beams = beams, []
        for place, (_, rank, token, total) in enumerate(sorted(candidates)):
            child = copy.deepcopy(parents[rank][1], {id(params): params})
            child.append([token])
            if child.reason == oracle.NONE:
                beams.append((total, child))
            elif place < width:
                score = total / step**params.length_penalty
                finished.append((child.output, score, total, child.reason))
            if len(beams) == width:
                break
        finished = sorted(finished, key=lambda beam: -beam[1])[:width]
        if not beams:
            break
        length = step
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = min(params.max_tokens or math.inf, max_seq_len - len(prompt))
        hope = np.max([total for total, _ in beams]) / length**params.length_penalty
        if len(finished) == width and (params.early_stopping is True or hope <= finished[-1][1]):
            break
    return finished, step
