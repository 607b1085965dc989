"""The benchmark: `python -m decoding.bench`."""

from decoding.bench.cli import main

__all__ = ["main"]
