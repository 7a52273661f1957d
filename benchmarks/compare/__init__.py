"""Runs this strategy and its peers on the same work. The commands are in benchmarks/README.md."""
