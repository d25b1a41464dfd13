"""What people touch: the command line, reports, the Python client and embedded mode."""
