"""d2_tracking beside the writers that people use without it. See docs/internals/benchmarks.md."""
