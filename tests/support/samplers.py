"""What the tests of the constraints and of the further samplers share."""

import math
import random

import pytest
import torch

from decoding import SamplingParams
from tests import oracle
from tests.support.checked import Checked, check_step, kept, seeded
from tests.support.rows import KINDS, SMALL, make_rows, pack_bitmask

# So few that words and repeats turn up by chance; some share a span, a word of bits or a tile.
LETTERS = (0, 1, 31, 300, SMALL - 1)


def check_histories(
    backend,
    settings,
    rounds=10,
    letters=LETTERS,
    prompt_length=12,
    banned=None,
    prompt_letters=None,
    **capacity,
):
    """Follow the oracle through random draws, appends, rewinds and resumes in other slots.

    In every other step, a bitmask removes the token `banned`.
    """
    rng, slots = random.Random(0), list(range(len(settings)))
    params = seeded(settings)

    def text(most, letters=letters):
        return rng.choices(letters, k=rng.randint(0, most))

    checked = Checked(backend, len(slots), SMALL, **capacity)
    checked.setup(slots, params, [text(prompt_length, prompt_letters or letters) for _ in slots])
    for step in range(rounds):
        logits = make_rows("flat", len(slots), SMALL, seed=step)
        logits[:, letters] += 10
        mask = None
        if banned is not None and step % 2:
            mask = pack_bitmask((torch.arange(SMALL) != banned).expand(len(slots), -1))
        checked.step(logits, slots, mask)
        requests = [checked.requests[slot] for slot in slots]
        if step % 5 == 1:
            checked.append(slots, [text(8) for _ in slots])
        elif step % 5 == 2:
            for slot, request in zip(slots, requests, strict=True):
                checked.rewind([slot], rng.randint(0, min(len(request.output), 4)))
        elif step % 5 == 3:
            slots = slots[1:] + slots[:1]
            checked.setup(slots, params, [r.prompt for r in requests], [r.output for r in requests])


def allowed_after(backend, settings, prompt=(), output=(), vocab=10):
    """The ids that one request can draw from equal logits."""
    logits = torch.zeros(1, vocab)
    return kept(check_step(backend, logits, [settings], [list(prompt)], [list(output)]).probs[0])


def kept_of(backend, probs, settings):
    """The ids that each request keeps of one row of probabilities."""
    return [kept(row) for row in check_step(backend, torch.tensor([probs]).log(), settings).probs]


def check_kinds_of_rows(backend, settings):
    """Every request on every kind of row, with ties from bfloat16."""
    for kind in KINDS:
        check_step(backend, make_rows(kind, 1, SMALL, torch.bfloat16).float(), settings)


def check_odd_rows(backend, settings):
    """One request on rows with +inf, a NaN, one token, none, and the lowest finite logit."""
    logits = make_rows("zipf", 5, SMALL)
    logits[0, [700, 9]] = math.inf
    logits[1, 1000] = math.nan
    logits[2:4] = -math.inf
    logits[2, 1234] = -7
    logits[4, ::3] = torch.finfo(torch.float32).min
    result = check_step(backend, logits, [settings] * 5)
    assert result.token_ids[[0, 2]].tolist() == [9, 1234]
    assert result.num_tokens.tolist() == [1, 0, 1, 0, 1]


def edited_alone(backend, cls, settings, logits, prompts=None, appended=None):
    """`logits` after a layer by itself, beside rows that it must skip or leave as they are."""
    rows, vocab = logits.shape
    slots = list(range(rows + 1, 1, -1))
    layer = backend.layer(cls, rows + 2, vocab)
    layer.setup(slots, seeded(settings), prompts)
    layer.setup([0], SamplingParams())
    if appended is not None:
        layer.append(slots, appended)
    original = torch.nn.functional.pad(torch.cat((logits, logits[:1], logits[:1])), (0, 3), value=9)
    edited = backend.tensor(original).clone()
    assert layer.forward(edited, [*slots, 0, -1]) is edited
    edited = edited.cpu()
    assert torch.equal(edited[rows:], original[rows:]) and (edited[:, vocab:] == 9).all()
    return edited[:rows, :vocab]


def check_edits_alone(backend, cls, settings, prompts, appended):
    """A penalty or a mask by itself changes the logits as the oracle does."""
    logits = make_rows("zipf", len(settings), SMALL)
    edited = edited_alone(backend, cls, settings, logits, prompts, appended)
    for row, params in enumerate(seeded(settings)):
        expected = oracle.Request(params, prompts[row], appended[row]).edited(logits[row].numpy())
        assert not torch.equal(edited[row], logits[row])
        torch.testing.assert_close(edited[row], torch.from_numpy(expected))


def check_like_transformers(backend, cls, field, processor, values, prompts=None):
    """A layer by itself gives what transformers' `processor` gives, for each of `values`."""
    make = getattr(pytest.importorskip("transformers"), processor)
    logits = make_rows("zipf", len(values), SMALL)
    edited = edited_alone(backend, cls, [{field: value} for value in values], logits, prompts)
    for row, value in enumerate(values):
        ids = torch.tensor([prompts[row] if prompts else [0]])
        expected = make(value)(ids, logits[row, None].clone())[0]
        assert expected.isinf().any()
        assert torch.equal(edited[row], expected)


def check_refused(backend, settings, message, **capacity):
    """`setup` refuses the request, and leaves the slot as it was."""
    decoder = backend.decoder(1, SMALL, **capacity)
    decoder.setup([0], SamplingParams(), outputs=[[5]])
    with pytest.raises(ValueError, match=message):
        decoder.setup([0], SamplingParams(**settings))
    assert decoder.output_ids(0) == [5]
