"""What a workflow is and what runs next: values and plain functions, with no I/O."""
