"""Benchmarks, query tables and caption files."""
