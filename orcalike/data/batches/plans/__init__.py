"""A batch plan is a pure function from a table's size to the rows of any step, one kind a file."""
