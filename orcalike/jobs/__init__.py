"""Scripts as Ray jobs."""
