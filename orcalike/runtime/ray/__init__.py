"""Workers that Ray Train starts, and blocks in Ray's object store."""
