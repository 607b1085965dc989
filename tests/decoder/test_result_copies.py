"""`to` brings a result over in one copy."""

import io
import pickle
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from decoding import DecodeResult, SamplingParams, VerifyResult
from decoding.result import RESULT_FIELDS, VERIFY_FIELDS, _await
from tests.support.backends import on
from tests.support.rows import SMALL, make_rows


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def values(result):
    names = VERIFY_FIELDS if isinstance(result, VerifyResult) else RESULT_FIELDS
    return {name: getattr(result, name).tolist() for name in names}


def calls(backend, **options):
    """A step and a verification, each of which takes `out`."""
    decoder = backend.decoder(3, SMALL, **options)
    decoder.setup(range(3), SamplingParams(logprobs=2, return_rank=True))
    logits, slots = backend.tensor(make_rows("flat", 6, SMALL)), backend.tensor(range(3))
    drafts = backend.tensor([[1]] * 3)
    return (
        lambda **kwargs: decoder.forward(logits[:3], slots, **kwargs),
        lambda **kwargs: decoder.verify(logits.view(3, 2, -1), slots, drafts, **kwargs),
    )


@on("cpu", "gpu")
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_takes_one_operation_and_outlasts_the_next_step(backend, non_blocking):
    for call, cls in zip(calls(backend), (DecodeResult, VerifyResult), strict=True):
        result = call()
        expected = values(result)
        with Operations() as operations:
            copy = result.to("cpu", non_blocking=non_blocking)
        call(out=result)
        assert operations.count == 1
        assert isinstance(copy, cls)
        assert values(pickle.loads(pickle.dumps(copy))) == values(copy) == expected
        assert expected != values(result)
        assert copy.token_ids.is_cpu


@on("cpu", "gpu")
def test_probs_and_parents_come_along(backend):
    result = calls(backend, max_beam_width=16)[0](return_probs=True)
    copy = result.to("cpu", non_blocking=True)
    assert torch.equal(copy.probs, result.probs.cpu())
    assert copy.parents.tolist() == [0, 1, 2]
    plain = calls(backend)[0]().to("cpu")
    assert plain.probs is plain.parents is None


@on("cpu")
def test_a_verification_that_a_caller_has_built_is_copied_too(backend):
    result = calls(backend)[1]()
    built = VerifyResult(**{name: getattr(result, name) for name in VERIFY_FIELDS})
    assert values(built.to("cpu")) == values(result)
    assert built.to("meta").path.is_meta


@on("cpu")
@pytest.mark.parametrize("use", [values, repr, pickle.dumps, lambda x: getattr(x, "probs", None)])
def test_any_first_use_of_a_copy_waits_for_its_arrival(backend, use):
    for call in calls(backend):
        result, arrival = call(), mock.Mock()
        copy = result.to("cpu")
        _await(copy, arrival)
        assert isinstance(copy, type(result)) and not arrival.synchronize.called
        use(copy)
        assert arrival.synchronize.call_count == 1
        assert values(copy) == values(result) and arrival.synchronize.call_count == 1


@on("gpu")
def test_a_copy_waits_when_it_is_read_and_only_for_itself(backend):
    for call in calls(backend):
        for _ in range(2):  # the first round may wait for kernels and for pinned memory
            torch.cuda._sleep(200_000_000)
            result, copied, later = call(), torch.cuda.Event(), torch.cuda.Event()
            copy = result.to("cpu", non_blocking=True)
            copied.record()
            queued = not copied.query()
            torch.cuda._sleep(600_000_000)
            later.record()
            arrived, overlapped = values(copy), not later.query()
            assert arrived == values(result)
            del copy
        assert queued and overlapped


def test_results_and_their_fields_can_be_saved(backend):
    for call in calls(backend):
        result, file = call(), io.BytesIO()
        expected = values(result)
        torch.save((result, {name: getattr(result, name) for name in expected}), file)
        whole, fields = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert values(whole) == {name: x.tolist() for name, x in fields.items()} == expected


def test_fields_serve_in_a_loss_and_can_be_changed(backend):
    for call in calls(backend):
        log_probs, weight = call().log_probs, backend.tensor(1.0).requires_grad_()
        (weight * log_probs.clamp_(min=-3)).sum().backward()
        assert weight.grad == log_probs.sum() < 0
