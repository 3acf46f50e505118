"""One reader for each format. Each gives a `LazyTable`: a schema, and parts to read."""
