"""Text to tokens and back, and chat templates, for every kind of checkpoint."""
