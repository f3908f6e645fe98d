"""A child workflow's side of the channels in its arguments. ``channels/service`` is the parent's.

A channel stays in the run that made it. The child *asks* its parent to make each select for it. If
the parent has the channel from its own parent, that select is a remote one too, so every workflow
deals only with its own children, and knows when they end.
"""
