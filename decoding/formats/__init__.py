"""Other systems' settings, translated into the fields of `SamplingParams`.

docs/requests.md has the tables. Ranges are left to `SamplingParams`, which checks the result.
"""
