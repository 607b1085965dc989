"""Other systems' settings, translated into the fields of `SamplingParams`.

spellings.py has the table of names, and settings.py reads by it for requests and configs alike.
Ranges are left to `SamplingParams`, which checks the result.
"""
