"""Compares `verify` with plain steps."""

import math

import torch

from tests.support.checked import seeded

PER_TOKEN = ("token_ids", "log_probs", "top_ids", "top_log_probs", "ranks", "entropy", "num_kept")


def check_against_forward(backend, settings, logits, masks=None, count=3, **options):
    """Verify drafts that are right up to some place, on logits `[B, steps, V]` by position."""
    rows, steps, vocab = logits.shape
    slots, logits = list(range(rows))[::-1], backend.tensor(logits)
    plain, fast = (backend.decoder(rows, vocab, **options) for _ in range(2))
    for decoder in (plain, fast):
        decoder.setup(slots, seeded(settings), [[0, 1, 2]] * rows)
    masks = None if masks is None else backend.tensor(masks)
    at = [(slice(None), step) for step in range(steps)]
    results = [plain.forward(logits[i], slots, None if masks is None else masks[i]) for i in at]
    truth = {
        name: torch.stack([getattr(result, name) for result in results], 1).cpu()
        for name in (*PER_TOKEN, "kept_ids", "num_tokens", "finish_reasons", "cum_log_probs")
    }
    done, lengths = torch.zeros(rows, dtype=torch.int64), truth["num_tokens"].sum(1)
    for turn in range(steps // (count + 1)):
        window = torch.arange(rows)[:, None], done[:, None] + torch.arange(count + 1)
        right = (torch.arange(rows) + 2 * turn) % (count + 2)
        drafts, places = truth["token_ids"][window][:, :count], torch.arange(count)
        drafts = torch.where(places == right[:, None], (drafts + 1) % vocab, drafts)
        some_masks = None if masks is None else masks[window]
        out = fast.verify(logits[window], slots, backend.tensor(drafts), token_bitmask=some_masks)
        added = (right.clamp(max=count) + 1).minimum(lengths - done)
        assert out.num_tokens.tolist() == added.tolist()
        used = torch.arange(count + 1) < added[:, None]
        for name, filler in zip(PER_TOKEN, (-1, 0, -1, -math.inf, 0, 0, 0), strict=True):
            expected = truth[name][window]
            expected[~used] = filler
            assert getattr(out, name).tolist() == expected.tolist(), name
        sets = truth["kept_ids"][window].masked_fill(~used[..., None], -1)
        assert out.kept_ids.sort().values.tolist() == sets.sort().values.tolist()
        accepted = places < right.minimum(added)[:, None]
        assert out.path.tolist() == torch.where(accepted, places, -1).tolist()
        done += added
        for name in ("finish_reasons", "cum_log_probs"):
            assert getattr(out, name).tolist() == truth[name][range(rows), done - 1].tolist()
    for slot, n in zip(slots, done.tolist(), strict=True):
        assert fast.output_ids(slot) == plain.output_ids(slot)[:n]


def draw_from(probs, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.multinomial(probs.flatten(0, -2), 1, generator=generator).view(probs.shape[:-1])
