"""gRPC and HTTP: bytes to requests, errors to status codes, and who may call what."""
