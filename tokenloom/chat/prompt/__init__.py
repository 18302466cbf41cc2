"""A conversation to a prompt: its history as the template can write it, and what the model must be told."""
