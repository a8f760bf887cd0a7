"""Validated, immutable models, demonstrations and features."""
