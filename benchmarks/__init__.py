"""Benchmarks of the pool and its peers. docs/performance.md gives the method."""
