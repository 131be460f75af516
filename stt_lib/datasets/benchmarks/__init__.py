"""Benchmark loaders. Each reads the annotations in their official layout, and decodes no image."""
