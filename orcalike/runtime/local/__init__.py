"""One worker on the caller's own thread, and blocks in its process."""
