"""Makes the same model in any process."""
