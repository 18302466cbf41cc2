"""Logits to text: the sampler, constraints, stop strings and the detokenizer."""
