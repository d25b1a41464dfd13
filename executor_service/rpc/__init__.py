"""The ExecutorService: requests in, messages out."""
