"""Compare very many draws from a real model's logits with the oracle, by chi-square."""

import sys
import time

import numpy as np
import torch
from scipy import stats

from decoding import SamplingParams
from tests import oracle
from tests.gpu_checks import count, parser_for
from tests.support.checked import SIGNIFICANCE, SLACK, chi_square
from tests.support.rows import load_real_logits

FILTERS = {
    "temperature": {"temperature": 1.2},
    "min_p": {"min_p": 0.003},
    "top_k": {"top_k": 50},
    "top_p": {"top_p": 0.9},
    "top_p_clipped": {"top_p": 0.7, "top_p_mode": "clipped"},
    "top_k_top_p": {"top_k": 40, "top_p": 0.95, "temperature": 0.8},
    "top_n_sigma": {"top_n_sigma": 2.5},
    "typical": {"typical_p": 0.9},
    "epsilon": {"epsilon_cutoff": 3e-4},
    "eta": {"eta_cutoff": 1e-3},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.05},
}
OTHER_PATHS = {
    "large_k": {"top_k": 1500},
    "small_p": {"top_p": 0.45, "temperature": 1.5},
    "min_p_last": {"top_p": 0.95, "min_p": 0.01, "min_p_last": True},
    "bias": {"logit_bias": {13: 4.0, 30: -np.inf}, "top_p": 0.9},
}
QUANTILES = 0.3, 0.6, 0.8, 1.0  # of the rows' entropies
BIN, CLASSES = 100, 16


def distribution(settings, row, slack=0.0):
    def given(**changes):
        params = SamplingParams(**settings | changes, seed=0)
        return oracle.Request(params).distribution(row.float().numpy(), slack=slack)

    if chance := settings.get("xtc_probability"):
        return chance * given(xtc_probability=1) + (1 - chance) * given(xtc_probability=0)
    return given()


def choose_rows(settings, rows):
    """One row for each quantile, in which no token lies within rounding of a threshold."""

    def settled(row):
        tight, loose = (distribution(settings, row, slack) > 0 for slack in (-SLACK, SLACK))
        return (tight == loose).all()

    starts = (round(quantile * (len(rows) - 1)) for quantile in QUANTILES)
    return torch.stack([next(filter(settled, (rows[i] for i in range(s, -1, -1)))) for s in starts])


def by_entropy(rows):
    return rows[torch.special.entr(rows.float().softmax(1)).sum(1).argsort()]


class Sampler:
    """Draws `[steps, batch]` tokens: each slot goes through its request's positions."""

    def __init__(self, backend, batch, vocab, draws):
        self.backend, self.batch = backend, batch
        self.decoder = backend.decoder(batch, vocab, max_seq_len=max(8192, draws // batch + 3))

    def draw(self, rows, params, draws):
        self.decoder.setup(list(range(self.batch)), params)
        slots = self.backend.tensor(torch.arange(self.batch))
        logits = self.backend.tensor(rows).repeat(self.batch // len(rows), 1)
        steps, out = 2 * -(-draws // (2 * self.batch)), None
        tokens = torch.empty(steps, self.batch, dtype=torch.int64, device=slots.device)
        for step in tokens:
            out = self.decoder.forward(logits, slots, out=out)
            step.copy_(out.token_ids)
        assert not out.finish_reasons.any()
        return tokens


def report(name, draws, statistic, freedom, outside, start):
    p = stats.chi2.sf(statistic, max(freedom, 1))
    passed = p > SIGNIFICANCE and not outside
    print(
        f"{name:30} {draws:.2e} draws  chi2 {statistic:7.0f} / {freedom:5}  p {p:<8.2g} "
        f"outside {outside}  {time.monotonic() - start:4.1f} s  {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def check_filter(sampler, name, settings, rows, draws):
    start, rows = time.monotonic(), choose_rows(settings, rows)
    tokens = sampler.draw(rows, SamplingParams(**settings), draws).view(-1, len(rows))
    statistic = freedom = outside = 0
    for row, drawn in zip(rows, tokens.T, strict=True):
        counts, probs = (
            drawn.bincount(minlength=len(row)).cpu().numpy(),
            distribution(settings, row),
        )
        more, bins = chi_square(counts, probs, BIN)
        statistic, freedom = statistic + more, freedom + bins
        outside += counts[probs == 0].sum()
    return report(f"{name}, V={rows.shape[1]}", tokens.numel(), statistic, freedom, outside, start)


def check_independence(sampler, name, settings, streams, rows, draws):
    """Neighbouring tokens, put in classes of about equal mass, follow the product distribution."""
    start, row = time.monotonic(), choose_rows(settings, rows)[-1:]
    probs = distribution(settings, row[0])
    classes = np.minimum((np.cumsum(probs) - probs) * CLASSES, CLASSES - 1).astype(np.int64)
    shares = np.bincount(classes, probs, CLASSES)
    drawn = sampler.backend.tensor(classes)[sampler.draw(row, streams, draws)]
    pairs = {
        "steps": (drawn[::2], drawn[1::2]),
        "rows": (drawn[:, ::2], drawn[:, 1::2]),
        "diagonal": (drawn[1:, ::2], drawn[:-1, 1::2]),  # as if seed and position were added
    }
    passed, joint = True, np.outer(shares, shares).flatten()
    for across, (first, second) in pairs.items():
        counts = (first * CLASSES + second).flatten().bincount(minlength=len(joint)).cpu().numpy()
        fit, outside = chi_square(counts, joint, BIN), counts[joint == 0].sum()
        passed &= report(f"{name}, {across}", 2 * counts.sum(), *fit, outside, start)
        start = time.monotonic()
    return passed


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--draws", type=count, default=10**8, help="for each filter")
    parser.add_argument("--columns", type=count, default=2048, help="of the rows, for those draws")
    parser.add_argument("--wide-draws", type=count, default=2 * 10**6, help="from whole rows")
    parser.add_argument("--pair-draws", type=count, default=2 * 10**7, help="for independence")
    parser.add_argument("--batch", type=count, default=8192, help="a multiple of 4")
    parser.add_argument("--only", nargs="+", choices=FILTERS | OTHER_PATHS, help="filters to check")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    whole, results = load_real_logits(), []
    narrow = by_entropy(whole[:, : args.columns])
    sampler = Sampler(args.backend, args.batch, args.columns, max(args.draws, args.pair_draws))

    def check_filters(sampler, filters, rows, draws):
        for name, settings in filters.items():
            if draws and name in (args.only or filters):
                results.append(check_filter(sampler, name, settings, rows, draws))

    check_filters(sampler, FILTERS, narrow, args.draws)
    if args.pair_draws:
        plain, nucleus = FILTERS["temperature"], FILTERS["top_p"]
        for name, settings, streams in (
            (
                "consecutive seeds",
                plain,
                [SamplingParams(seed=s, **plain) for s in range(args.batch)],
            ),
            ("split seed", nucleus, SamplingParams(seed=0, **nucleus).split(args.batch)),
        ):
            results.append(
                check_independence(sampler, name, settings, streams, narrow, args.pair_draws)
            )
    if args.wide_draws:
        sampler = Sampler(args.backend, args.batch, whole.shape[1], args.wide_draws)
        check_filters(sampler, FILTERS | OTHER_PATHS, by_entropy(whole), args.wide_draws)
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
