"""One thin adapter for each protocol, as handlers of bytes that any transport can serve."""
