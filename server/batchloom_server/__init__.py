"""The batchloom server."""
