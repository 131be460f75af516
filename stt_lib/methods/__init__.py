"""The image retrieval methods, and `Data`, their input. None depends on a benchmark. registry.py imports them all."""
