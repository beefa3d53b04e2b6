"""When batches leave, who rides in them and how they are joined. It has no event loop, and is told the time."""
