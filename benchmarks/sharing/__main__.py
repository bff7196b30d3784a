"""Benchmarks of stores that read each other's cache."""

import argparse

from benchmarks.sharing import directory, first_token, hits, reading

parser = argparse.ArgumentParser("python -m benchmarks.sharing", description=__doc__)
benchmarks = parser.add_subparsers(required=True)
for module in (hits, reading, first_token, directory):
    module.add_to(benchmarks)
arguments = parser.parse_args()
arguments.run(arguments)
