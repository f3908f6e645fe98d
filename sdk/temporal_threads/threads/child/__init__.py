"""Threads that run as child workflows: the parent's side, the child's side, and their messages."""
