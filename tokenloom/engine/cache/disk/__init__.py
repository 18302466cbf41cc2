"""The prefix cache's second tier: blocks, windows and states in files, which outlast the process."""
