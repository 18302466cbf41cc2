"""Where each sequence's keys, values and states lie, and which of them others may reuse."""
