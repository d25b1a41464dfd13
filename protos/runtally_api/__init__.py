"""The gRPC contract of both services, and the code generated from it."""
