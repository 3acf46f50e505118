"""One adapter for each kind of input. Each gives its rows as Arrow blocks."""
