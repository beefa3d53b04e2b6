"""batchloom.v1.Batchloom."""
