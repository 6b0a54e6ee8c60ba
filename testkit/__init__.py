"""The harnesses that the tests and the benchmarks share. See docs/development.md."""
