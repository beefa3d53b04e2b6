"""The bytes that admitted requests may hold between them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Budget:
    max_bytes: int
    max_requests: int
    held_bytes: int = 0

    def pushback_ms(self) -> int:
        """How long a refused caller should wait before it tries again."""
        return 10
