"""What the user sees of a call: its progress and its history."""
