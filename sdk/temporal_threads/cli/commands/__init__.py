"""The subcommands of ``temporal-threads``, one in each module."""
