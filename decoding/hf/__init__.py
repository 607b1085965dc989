"""This library's sampler inside transformers. docs/transformers.md has the details."""

from decoding.hf.installed import install, uninstall
from decoding.hf.loops import generate

__all__ = ["generate", "install", "uninstall"]
