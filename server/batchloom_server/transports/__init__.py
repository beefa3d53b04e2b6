"""What carries requests: gRPC, HTTP, listeners and shared memory. They see bytes, headers and deadlines."""
