"""What the workers run on a batch."""
