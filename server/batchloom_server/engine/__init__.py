"""Admits requests, has them batched and run, and ends each once. It knows no protocol and no transport."""
