"""The gRPC side: requests in, messages out."""
