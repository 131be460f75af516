"""The models behind the cache: each embedding and each answer is computed once, and read from the cache after."""
