"""Plugins that make this library the sampler of a serving engine; see docs/serving.md."""
