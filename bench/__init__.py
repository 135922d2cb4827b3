"""Benchmarks of hmlp against its peers. Run `python -m bench --help`."""
