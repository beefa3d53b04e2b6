"""Metrics, statistics, tracing and logs."""
