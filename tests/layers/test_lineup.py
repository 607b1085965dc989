"""The layers of a default decoder, all together."""

import re
from pathlib import Path

import pytest
import torch

from decoding import SamplingParams
from decoding.capacity import Capacity
from tests.support.backends import gpu_only, on
from tests.support.checked import check_step, fields, seeded
from tests.support.drafts import check_against_forward
from tests.support.gpu import capture
from tests.support.rows import LARGE_PADDED, MEDIUM, SMALL, make_rows
from tests.support.samplers import LETTERS, check_histories

CONSTRAINTS = [
    {"bad_words": [[0, 1], [31], [1, 1, 300]]},
    {"stop_words": [[0, 0, 1]], "min_tokens": 5},
    {"no_repeat_ngram_size": 3},
    {"allowed_ids": [*LETTERS, 7]},
    {"thinking_budget": 3, "thinking_start": [300], "thinking_end": [7, 0]},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_breakers": [[31]]},
    {"sequence_bias": {(0, 1): 1.5, (300, 0, 1): -1}, "begin_suppress_tokens": [1]},
    {"forced_bos_token_id": 0, "forced_eos_token_id": [7], "max_tokens": 14},
]
FILTERS = [
    {"top_n_sigma": 2.2},
    {"typical_p": 0.9},
    {"epsilon_cutoff": 3e-4},
    {"eta_cutoff": 2e-3},
    {"xtc_probability": 0.7, "xtc_threshold": 0.03},
    {"top_h": 0.9},
]
TEMPERATURES = [{"dynatemp_range": 0.5}, {"temperature": 0.7, "temperature_last": True}]
EVERYTHING = {name: value for each in CONSTRAINTS + FILTERS for name, value in each.items()}


def test_one_request_may_use_every_layer(backend):
    rest = {"logit_bias": {1: 0.5, 7: 9}, "end_ids": [7], "temperature": 1.5, "logprobs": 2}
    rest |= {"min_p": 0.2, "repetition_penalty": 1.05, "top_k": 4, "top_p": 0.9}
    rest |= {"fallback_id": 0, "return_rank": True}
    others = [
        {"reverse_penalties": True},
        {"min_p_last": True},
        {"temperature": 0},
        {"top_k": 0, "presence_penalty": 0.3},
        *TEMPERATURES,
    ]
    settings = [EVERYTHING | rest | other for other in others]
    decoder = backend.decoder(len(settings), SMALL)
    for layer in decoder.layers:
        assert any(layer.pack(params) is not None for params in seeded(settings)), layer
    check_histories(backend, settings, banned=LETTERS[2])


def test_verified_drafts_are_the_tokens_of_plain_steps(backend):
    settings = [*CONSTRAINTS, *FILTERS, *TEMPERATURES]
    logits = make_rows("flat", len(settings) * 16, SMALL).view(len(settings), 16, SMALL)
    logits[:, :, LETTERS] += 10
    check_against_forward(backend, settings, logits)


def test_a_draft_that_completes_a_bad_word_is_rejected(backend):
    decoder = backend.decoder(1, 10)
    decoder.setup([0], SamplingParams(temperature=0, bad_words=[[7, 8, 9]]), outputs=[[7]])
    decoder.verify(backend.tensor(torch.eye(10)[None, [8, 9, 5]]), [0], [[8, 9]])
    assert decoder.output_ids(0) == [7, 8, 0]


def test_filters_on_a_real_model(backend, real_logits):
    settings = [{"temperature": 1.2, **each} for each in FILTERS]
    for row in real_logits[5 :: backend.pick(emulated=32, cpu=16, gpu=8)][:8]:
        check_step(backend, row[None, :MEDIUM], settings)


@on("emulated", "gpu")
def test_a_slot_takes_at_most_three_bytes_per_token_of_the_vocabulary(backend):
    decoder = backend.decoder(16, LARGE_PADDED)
    per_slot = (decoder.allocated_size + decoder.workspace_size) / 16
    assert per_slot <= 3 * LARGE_PADDED + 4 * decoder.capacity.max_seq_len


@gpu_only
def test_a_graph_captured_for_plain_requests_serves_every_layer(backend):
    params = seeded([*CONSTRAINTS, *FILTERS, *TEMPERATURES, EVERYTHING | {"top_n_sigma": 30}])
    listed = list(range(len(params)))
    slots, logits = backend.tensor(listed), make_rows("flat", len(listed), SMALL)
    logits[:, LETTERS] += 10
    logits = backend.tensor(logits)
    eager, replayed = (backend.decoder(len(listed), SMALL) for _ in range(2))
    replayed.setup(listed, SamplingParams())
    replayed.forward(logits, slots)
    graph, result = capture(lambda: replayed.forward(logits, slots))
    for decoder in (eager, replayed):
        decoder.setup(listed, params, [[0, 1, 300]] * len(listed))
    for step in range(30):
        graph.replay()
        assert fields(result) == fields(eager.forward(logits, slots))
        for decoder in (eager, replayed) if step % 7 == 6 else ():
            decoder.rewind(listed, 2)
    assert result.num_tokens.sum() >= len(listed) - 2


@pytest.mark.parametrize("model", [SamplingParams, Capacity])
def test_the_manual_has_a_row_for_every_parameter_and_limit(model):
    manual = (Path(__file__).parents[2] / "docs" / "parameters.md").read_text(encoding="utf-8")
    documented = re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)
    assert [name for name in documented if name in model.model_fields] == list(model.model_fields)
