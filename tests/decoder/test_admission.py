"""What `setup` takes: placeholders, padding, seeds and empty requests; and `validate`."""

import pytest
import torch

from decoding import FinishReason, SamplingParams
from decoding.kernels.protocol import TokenRows
from decoding.layers.core import inputs
from tests.support.backends import alone, on
from tests.support.checked import Checked, check_step, kept
from tests.support.rows import SMALL, make_rows
from tests.support.samplers import LETTERS, check_histories
from tests.support.user_layers import decoder_with, layer

IMAGE = SMALL + 5


def test_placeholders_count_for_length_and_match_nothing(backend):
    """Deleting them would join 1 and 2, and ban 2; if they matched each other, 3 would be."""
    prompts = [[1, IMAGE, 2, 1], [-200, 3, -200], [0, IMAGE], [4, IMAGE, 0, 4]]
    settings = [{"no_repeat_ngram_size": 2}] * 2 + [
        {"bad_words": [[0, 5]]},
        {"no_repeat_ngram_size": 1},
    ]
    result = check_step(
        backend, torch.zeros(1, SMALL), settings, prompts, prompt_placeholders=True, max_seq_len=5
    )
    assert [SMALL - len(kept(row)) for row in result.probs] == [0, 0, 0, 2]
    assert result.finish_reasons.tolist() == [FinishReason.LENGTH, 0, 0, FinishReason.LENGTH]


def test_every_rule_on_the_history_follows_the_oracle_beside_placeholders(backend):
    settings = [
        {"repetition_penalty": 1.5, "presence_penalty": 1, "penalize_prompt": True},
        {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_breakers": [[0, 1]]},
        {"dry_multiplier": 2, "dry_allowed_length": 1},
        {"no_repeat_ngram_size": 2},
        {"bad_words": [[0, 1], [1, 0, 31]], "stop_words": [[0, 0, 0]]},
        {"thinking_budget": 4, "thinking_start": [0], "thinking_end": [1, 31]},
    ]
    prompts = [*LETTERS[:3], IMAGE, -1]
    check_histories(
        backend, settings * 2, 5, prompt_length=24, prompt_letters=prompts, prompt_placeholders=True
    )


def test_a_users_layer_sees_a_placeholder_as_minus_one():
    seen = []
    spy = layer(observe=lambda self, change: seen.append(change.tokens.tolist()))
    decoder_with(spy, prompt_placeholders=True).setup([0], SamplingParams(), [[1, 77, -9, 2]])
    assert seen == [[[1, -1, -1, 2]]]


@pytest.mark.parametrize("placeholders", [False, True])
@pytest.mark.parametrize("trimmed_by", ["the host", "the back end"])
def test_trailing_minus_ones_of_a_matrix_are_padding(
    backend, placeholders, trimmed_by, monkeypatch
):
    prompts, outputs = (
        torch.tensor([[1, 2, 1], [1, -1, -1], [-1, -1, -1]]),
        torch.tensor([[-1, -1], [3, 1], [5, -1]]),
    )
    if trimmed_by == "the back end":  # as for tensors on a GPU, which the host cannot read
        prompts, outputs = backend.tensor(prompts), backend.tensor(outputs)
        monkeypatch.setattr(
            inputs,
            "token_rows",
            lambda x, *_, **__: TokenRows(
                x.flatten(), list(range(0, x.numel() + 1, x.shape[1])), True
            ),
        )
    decoder = backend.decoder(3, 9, max_seq_len=5, prompt_placeholders=placeholders)
    decoder.setup([0, 1, 2], SamplingParams(no_repeat_ngram_size=2), prompts, outputs)
    assert [decoder.output_ids(slot) for slot in range(3)] == [[], [3, 1], [5]]
    probs = decoder.forward(backend.tensor(torch.zeros(3, 9)), [0, 1, 2], return_probs=True).probs
    assert [(row == 0).nonzero().flatten().tolist() for row in probs] == [[2], [3], []]


@on("gpu")
def test_a_padded_matrix_on_the_gpu_is_trimmed_without_a_wait(backend):
    decoder, prompts = backend.decoder(2, 9), backend.tensor([[4, -1], [-1, 4]])
    torch.cuda.set_sync_debug_mode("error")
    try:
        decoder.setup([0, 1], SamplingParams(temperature=0, bad_words=[[4, 0]]), prompts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    result = decoder.forward(backend.tensor(torch.zeros(2, 9)), [0, 1])
    assert (result.token_ids[0], result.finish_reasons.tolist()) == (1, [0, FinishReason.ERROR])


@alone
def test_without_the_option_only_a_matrix_may_end_in_minus_one(backend):
    decoder = backend.decoder(1, 9)
    for prompts in ([[1, -1]], torch.tensor([[-1, 1]]), torch.tensor([[1, -2]]), [[9]]):
        with pytest.raises(ValueError, match="prompts holds the token id"):
            decoder.setup([0], SamplingParams(), prompts)


@alone
def test_seeds_replace_those_of_shared_parameters(backend):
    seeds, logits = [5, 2**64 - 1, -3], backend.tensor(make_rows("flat", 1, SMALL).expand(6, -1))
    decoder = backend.decoder(6, SMALL)
    decoder.setup([0, 1, 2], SamplingParams(seed=1), seeds=seeds)
    decoder.setup([3, 4, 5], [SamplingParams(seed=seed) for seed in seeds])
    tokens = decoder.forward(logits, list(range(6))).token_ids.tolist()
    assert (tokens[:3], len(set(tokens)), decoder.seed(1)) == (tokens[3:], 3, 2**64 - 1)
    for bad, message in (([2**64], "seeds must be from"), ([1, 2], "seeds has 2 rows")):
        with pytest.raises(ValueError, match=message):
            decoder.setup([0], SamplingParams(), seeds=bad)


def test_a_request_for_no_tokens_starts_finished(backend):
    checked = Checked(backend, 1, 9).setup([0], SamplingParams(max_tokens=0, end_ids=[2]), [[2]])
    checked.append([0], [[3]])
    result = checked.step(torch.zeros(1, 9), [0])
    assert (result.num_tokens, result.finish_reasons) == (0, FinishReason.LENGTH)


@alone
@pytest.mark.parametrize(
    ("settings", "lengths", "message"),
    [
        ({"end_ids": range(65)}, (), "max_end_ids=65"),
        ({"logit_bias": {SMALL: 1}}, (), "logit_bias holds the token id"),
        ({"beam_width": 2}, (), "max_beam_width=2"),
        ({}, (8000, 193), "max_seq_len=8193"),
        ({}, (-1,), "at least 0"),
    ],
)
def test_validate_refuses_what_setup_would(backend, settings, lengths, message):
    decoder = backend.decoder(1, SMALL)
    decoder.validate(SamplingParams(end_ids=range(64)), 8000, 192)
    with pytest.raises(ValueError, match=message):
        decoder.validate(SamplingParams(**settings), *lengths)
