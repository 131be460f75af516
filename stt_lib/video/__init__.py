"""MoRe, composed video retrieval: its methods and benchmarks."""
