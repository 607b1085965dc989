"""`python -m decoding --check`: tests each back end of a device against the CPU."""

import functools
from collections.abc import Callable, Iterator

import torch

from decoding.check import judges, runs, speed
from decoding.check.inputs import Sizes
from decoding.check.runs import Record, Subject

__all__: list[str] = []

Run = Callable[[Subject], list[Record]]

_RUNS: dict[str, Run] = {
    "slot calls": runs.slot_calls,
    "drafts": runs.drafts,
    "beam search": runs.beams,
    "operators": runs.operators,
}
_REPORT = (
    "Please report this, with all of the output above, on the issue tracker of the repository\n"
    "that you installed decoding-layers from."
)


def backends_of(device: torch.device) -> list[str]:
    """The kernels come last, as a fault in one can spoil the device for all that follows."""
    return ["torch", "hip" if torch.version.hip else "cuda"] if device.type == "cuda" else ["torch"]


def _steps(subject: Subject) -> list[Record]:
    return runs.steps(subject, probs=True)


def _checks(
    subject: Subject, result: Callable[[Run, Subject], list[Record]]
) -> Iterator[tuple[str, Callable[[], str]]]:
    cpu = Subject("torch", torch.device("cpu"), subject.sizes)

    def against_cpu(run: Run, judge: Callable[[list[Record], list[Record]], str]) -> str:
        verdict = judge(result(run, subject), result(run, cpu))
        return "runs; other devices are compared with this" if subject == cpu else verdict

    yield "features", lambda: against_cpu(_steps, functools.partial(judges.features, subject))
    for name, run in _RUNS.items():
        yield name, functools.partial(against_cpu, run, judges.as_on_the_cpu)
    yield "repeatability", lambda: judges.repeatability(subject, result(_steps, subject))
    if subject.device.type == "cuda":
        yield "graph replay", lambda: judges.graph_replay(subject, result(_steps, subject))
    yield "chi-square", lambda: judges.draws(subject)


def _attempt(backend: str, name: str, check: Callable[[], str]) -> bool:
    print(f"{backend:<7}{name:<15}", end="", flush=True)  # a crash then shows where it was
    try:
        print(f"ok      {check()}")
    except judges.Difference as difference:
        print(f"FAILED  {difference}")
        return False
    except Exception as error:  # whatever it is, the report is for it
        print(f"FAILED  with {type(error).__name__}: {error}")
        return False
    return True


def check(device: torch.device, sizes: Sizes) -> bool:
    """Print each check as it ends, and then the times. Return whether all passed."""
    result = functools.cache(lambda run, subject: run(subject))
    subjects = [Subject(name, device, sizes) for name in backends_of(device)]
    print(f"\n{sizes.vocab:,} logits of {sizes.dtype} a row. Kernels compile on their first use.")
    right = [
        subject
        for subject in subjects
        if all([_attempt(subject.backend, *each) for each in _checks(subject, result)])  # noqa: C419
    ]
    if right:
        print()
        for name, *cells in speed.table(right):
            print(f"{name:<20}", *(f"{cell:>11}" for cell in cells), flush=True)
    print("\nAll checks passed." if right == subjects else f"\nSome checks FAILED.\n{_REPORT}")
    return right == subjects
