"""Finds the row that has ended a call, and shows it to the user."""
