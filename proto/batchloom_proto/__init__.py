"""What the server and the clients share: messages, tensors, errors and deadlines."""
