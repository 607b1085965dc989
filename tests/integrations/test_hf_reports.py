"""The log-probs, entropies and kept sets in `generate`'s dict form."""

import pytest
import torch

from decoding import SamplingParams, hf, ops
from tests.support.backends import on
from tests.support.hf import PAD, PROMPTS, installed, tiny_model

pytestmark = on("cpu", "gpu")
ROLLOUT = SamplingParams(
    temperature=1.5,
    top_p=0.8,
    logprobs=0,
    logprobs_mode="sampled",
    return_entropy=True,
    return_kept=True,
)


def generate(model, params, **options):
    ids = torch.tensor(PROMPTS, device=model.device)
    options = {"return_dict_in_generate": True, "output_logits": True, "seed": 3} | options
    return model.generate(
        ids, attention_mask=ids != PAD, max_new_tokens=6, params=params, **options
    )


def test_a_trainer_finds_the_very_same_log_probs(backend):
    params = [ROLLOUT, ROLLOUT.model_copy(update={"max_tokens": 2}), ROLLOUT]
    out = generate(tiny_model("llama", backend), params, custom_generate=hf.generate)
    assert out.scores is None and "top_ids" not in out
    assert (out.num_kept[1] > 0).tolist() == [True, True, False, False, False, False]
    tokens = out.sequences[:, -6:].masked_fill(out.num_kept == 0, -1)
    for route in ({"top_p": 0.8}, {"kept_ids": out["kept_ids"]}):
        again = ops.score_for_training(torch.stack(out.logits, 1), tokens, temperature=1.5, **route)
        assert again.log_probs.tolist() == out.log_probs.tolist()
        torch.testing.assert_close(again.entropy, out.entropy)


def test_widths_are_those_asked_for_whatever_decoder_is_kept(backend):
    with installed(tiny_model("llama", backend)) as model:
        wide = generate(model, ROLLOUT.model_copy(update={"logprobs": 5}))
        best = {"logprobs": 3, "return_rank": True}
        limit = int(wide.num_kept.median())
        narrow = generate(model, ROLLOUT.model_copy(update=best), max_kept=limit)
    assert torch.equal(narrow.top_ids, wide.top_ids[..., :3]) and narrow.ranks.max() > 1
    assert narrow.kept_ids.shape == (3, 6, limit) and (narrow.num_kept > limit).any()
    listed = (narrow.kept_ids >= 0).sum(-1)
    assert torch.equal(listed, (wide.num_kept * (wide.num_kept <= limit)).long())


def test_what_would_be_lost_is_refused(backend):
    model, own = tiny_model("llama", backend), {"custom_generate": hf.generate}
    with pytest.raises(ValueError, match="need return_dict_in_generate"):
        generate(model, SamplingParams(return_entropy=True), return_dict_in_generate=False, **own)
    with pytest.raises(ValueError, match="max_kept has no effect"):
        generate(model, SamplingParams(), max_kept=5, **own)


def test_raw_reports_are_the_models_own_whatever_processors_come_first(backend):
    def in_place(ids, scores):
        return scores.mul_(0.5)

    raw = SamplingParams(logprobs=2, return_entropy=True, return_rank=True)
    params = [raw, raw.model_copy(update={"max_tokens": 2}), ROLLOUT]
    first = {"suppress_tokens": list(range(30)), "logits_processor": [in_place]}
    with installed(tiny_model("llama", backend)) as model:
        out = generate(model, params, **first)
    every, tokens = torch.stack(out.logits, 1).log_softmax(-1), out.sequences[:, -6:, None]
    taken = every.gather(2, tokens)
    for row, steps in ((0, slice(6)), (1, slice(2))):
        at = row, steps
        torch.testing.assert_close(out.log_probs[at], taken[at][:, 0])
        torch.testing.assert_close(out.entropy[at], -(every * every.exp()).sum(-1)[at])
        assert out.top_ids[at].tolist() == every.topk(2).indices[at].tolist()
        assert out.ranks[at].tolist() == (every >= taken).sum(-1)[at].tolist()
    assert not out.log_probs[1, 2:].any()
    scores = (every[2] * 0.5).index_fill(1, backend.tensor(range(30)), -torch.inf)
    sampled = ops.score_for_training(scores, tokens[2, :, 0], temperature=1.5, top_p=0.8)
    torch.testing.assert_close(out.log_probs[2], sampled.log_probs)
