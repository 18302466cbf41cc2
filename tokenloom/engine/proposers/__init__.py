"""Speculative decoding: where drafts come from, and how they join a step."""
