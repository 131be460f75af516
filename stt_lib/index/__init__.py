"""One gallery and its embeddings."""
