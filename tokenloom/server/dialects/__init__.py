"""The protocols of other servers, each as a renaming of our requests and events."""
