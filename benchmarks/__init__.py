"""Benchmarks of texbias against the usual alternatives. Run `python -m benchmarks --help`."""
