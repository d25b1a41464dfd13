"""The live dashboard. It is a client of the two services, and keeps nothing of its own."""
