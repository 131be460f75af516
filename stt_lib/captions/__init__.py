"""Caption search: its methods, its benchmarks and the tuning of T5."""
