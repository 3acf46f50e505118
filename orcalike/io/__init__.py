"""Lists, reads and writes files, at a local path or a URI."""
