"""Sampling from a vocabulary that is split among ranks."""
