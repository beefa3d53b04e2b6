"""`--transport envoy`: Envoy speaks HTTP/2, and pyvoy runs the service in an interpreter inside it."""
