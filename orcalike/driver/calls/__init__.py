"""One module for each public call of the estimator."""
