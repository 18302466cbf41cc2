"""Who runs next: sequences, the block pool, the scheduler, the step loop and the worker."""
