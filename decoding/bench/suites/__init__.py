"""One module for each `--suite` but the default."""
