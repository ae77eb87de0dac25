"""Copies of a finished output in other forms."""
