"""Carrying signals over continue-as-new: those unread on channels, and those held from handlers."""
