"""One reader for each format. Each gives a `Layout`: a schema, and parts to read."""
