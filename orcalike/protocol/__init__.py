"""What the driver asks of the workers, and what they report."""
