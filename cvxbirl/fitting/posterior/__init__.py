"""Draws from the whole posterior, and what they say."""
