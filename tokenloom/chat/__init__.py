"""A conversation to tokens, and an answer to typed events. Nothing here knows HTTP."""
