"""The subcommands of `batchloom`."""
