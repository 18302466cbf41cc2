"""One small set of operations, three times: torch (the reference), C for a CPU, Triton for a GPU."""
