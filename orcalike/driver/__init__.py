"""What runs in the user's process: each call of the estimator, its model and its workers."""
