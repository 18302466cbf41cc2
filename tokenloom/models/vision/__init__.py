"""Models that see: from a picture to the embeddings that take its place in a prompt."""
