"""What the caches on disk share: a bounded folder, and files that show their own damage."""
