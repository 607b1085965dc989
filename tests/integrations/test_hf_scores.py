"""`output_scores`, and processors that give the scores another dtype or shape."""

import math

import pytest
import torch

from decoding import SamplingParams
from tests.support.backends import on
from tests.support.checked import label
from tests.support.hf import PROMPTS, VOCAB, Generator

cpu = on("cpu")
devices = on("cpu", "gpu")
DICT = {"return_dict_in_generate": True, "output_scores": True}
CUT = -math.inf


def first_scores(backend, logits, **settings):
    """The first scores of a row that starts with these logits, and goes on far below them."""
    row = backend.tensor([logits + [-70.0] * (VOCAB - len(logits))])
    settings |= {"logits_processor": [lambda ids, scores: row.clone()], "max_new_tokens": 1}
    scores = Generator(backend, prompts=PROMPTS[:1]).ours(**settings, **DICT).scores[0][0]
    return scores[: len(logits) + 1].tolist()


@devices
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 3}, [180, 60, 30, CUT, CUT]),
        ({"top_k": 4}, [180, 60, 30, 30, CUT]),
        ({"top_k": 0, "min_p": 0.0}, [180, 60, 30, 30, -700]),
        ({"top_k": 3, "top_p": 0.99}, [180, CUT, CUT, CUT, CUT]),
        ({"top_k": 0, "epsilon_cutoff": 0.001}, [180, CUT, CUT, CUT, CUT]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_kept_token_whose_probability_underflows_does_not_look_cut(backend, settings, expected):
    logits, settings = [18.0, 6.0, 3.0, 3.0], settings | {"temperature": 0.1}
    assert first_scores(backend, logits, do_sample=True, **settings) == pytest.approx(expected)
    log_probs = first_scores(backend, logits, params=SamplingParams(**settings))
    assert log_probs == pytest.approx([score - 180 for score in expected], abs=1e-3)


@on("cpu", "emulated", "gpu")
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (SamplingParams(temperature=0.1, logit_bias={1: 1, 2: CUT}), [0, -110, CUT, -880]),
        (SamplingParams(temperature=0.1, top_k=2, logit_bias={2: 4}), [0, CUT, -110, CUT]),
        (SamplingParams(temperature=0.1, temperature_last=True, top_k=3), [0, -120, -150, CUT]),
        (SamplingParams(temperature=0), [0, CUT, CUT, CUT]),
        (SamplingParams(temperature=0.1, allowed_ids=[1, 2]), [CUT, 0, -30, CUT]),
    ],
    ids=label,
)
def test_the_scores_of_unlikely_tokens_follow_the_edits_of_params(backend, params, expected):
    scores = first_scores(backend, [18.0, 6.0, 3.0], params=params)
    assert scores == pytest.approx(expected, abs=1e-3)


@devices
@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.3},
        {"do_sample": True, "top_k": 7, "temperature": 2.0},
        {"params": SamplingParams(top_p=0.8, frequency_penalty=1, dry_multiplier=1, min_p=0.01)},
    ],
    ids=label,
)
def test_asking_for_scores_changes_no_token(backend, settings):
    generator = Generator(backend)
    with_scores = generator.ours(seed=1, **settings, **DICT).sequences
    assert with_scores.tolist() == generator.ours(seed=1, **settings).tolist()


def wider(input_ids, scores):
    return torch.cat([scores, scores[:, :3] - 50], 1)


PROCESSORS = {
    "float64": lambda ids, z: z.double(),
    "finer than float32": lambda ids, z: 1 + z.double() * 1e-12,
    "larger than float32": lambda ids, z: z.double() * 1e60,
    "bfloat16": lambda ids, z: z.bfloat16(),
    "integers": lambda ids, z: z.argsort().argsort(),
    "narrower": lambda ids, z: z[:, :20],
    "wider": wider,
    "narrower later": lambda ids, z: z[:, : 60 - 4 * ids.shape[1]],
    "wider later": lambda ids, z: wider(ids, z) if ids.shape[1] > 6 else z,
    "one row": lambda ids, z: z.mean(0, keepdim=True),
    "no rows": lambda ids, z: z[0],
    "transposed in memory": lambda ids, z: z.t().contiguous().t(),
}


@devices
@pytest.mark.parametrize("name", PROCESSORS)
def test_a_processor_may_change_the_dtype_or_the_shape(backend, name):
    generator = Generator(backend)
    settings = {"logits_processor": [PROCESSORS[name]], "repetition_penalty": 1.3}
    settings["max_new_tokens"] = 4
    ours, stock = generator.ours(**settings, **DICT), generator.stock(**settings, **DICT)
    assert ours.sequences.tolist() == stock.sequences.tolist()
    torch.testing.assert_close(ours.scores, stock.scores)


@cpu
@pytest.mark.parametrize("name", ["float64", "narrower", "wider", "wider later"])
def test_such_a_processor_also_goes_with_sampling_and_with_params(backend, name):
    generator = Generator(backend)
    settings = {"logits_processor": [PROCESSORS[name]], "max_new_tokens": 4, **DICT}
    stock = generator.stock(do_sample=True, top_k=1, **settings)
    ours = generator.ours(do_sample=True, top_k=1, **settings)
    torch.testing.assert_close(ours.scores, stock.scores)
    greedy = generator.ours(params=SamplingParams(top_k=1), **settings)
    assert greedy.sequences.tolist() == ours.sequences.tolist() == stock.sequences.tolist()


@cpu
@pytest.mark.parametrize("name", ["float64", "narrower", "wider"])
def test_and_with_beams_where_stock_takes_it(backend, name):
    generator = Generator(backend)
    settings = {"logits_processor": [PROCESSORS[name]], "max_new_tokens": 4, "num_beams": 2}
    try:
        expected = generator.stock(**settings)
    except RuntimeError:
        pytest.skip("this version's beam search needs the model's own width")
    assert generator.ours(**settings).tolist() == expected.tolist()
