"""UCM and LMCache under load: `python -m benchmarks.load --help`."""
