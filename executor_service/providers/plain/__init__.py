"""One streamed request to a model API, with no tools and no session."""
