"""The key-value cache, matrices, file metadata, migrations and user data. Nothing here runs a model."""
