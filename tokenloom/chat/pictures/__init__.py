"""Pictures in a conversation: where each is (`sources`), how it is fetched, and how its file is read."""
