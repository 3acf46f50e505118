"""What runs a worker and holds a block: Ray, or the user's own process."""
