"""Loaded models, and what they share: a registry that lends them out, and the memory budget."""
