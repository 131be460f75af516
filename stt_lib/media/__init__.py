"""Finding and decoding images and clips, with their scenes, tiles and duplicates."""
