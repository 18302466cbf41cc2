"""Using tokenloom from Python. The public names are exported by the top-level package."""
