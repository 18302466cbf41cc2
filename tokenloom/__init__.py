"""A fast, repeatable and exact inference server for language models."""
