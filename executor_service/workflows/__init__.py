"""From workflow files to a graph that the engine can run."""
