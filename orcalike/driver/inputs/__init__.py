"""Gets a call's data and callbacks ready for the workers."""
