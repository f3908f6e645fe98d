"""Helpers that run in a client, outside any workflow."""
