"""The bytes that requests and replies may hold between them, from the first received to the last sent."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class Budget:
    max_bytes: int
    max_requests: int
    held_bytes: int = 0
    pushback_ms: Callable[[], int] = lambda: 10
    """How long a refused caller should wait before it tries again."""
