"""Tokens to logits: checkpoints, the decoder, its families and the fallback."""
