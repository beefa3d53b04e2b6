"""gRPC on grpcio's completion queue, which the event loop reads itself, so that a turn's calls are handled together."""
