"""When batches leave (scheduler), how they are joined (assembly), and how slices find callers (rendezvous)."""
