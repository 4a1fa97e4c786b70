"""The subcommands of `emberfl`."""
