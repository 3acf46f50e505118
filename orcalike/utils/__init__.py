"""Argument checks, redaction, time limits and tables for display."""
