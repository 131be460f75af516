"""Timing benchmarks, each beside a plain baseline from the same run. docs/performance.md describes them."""
