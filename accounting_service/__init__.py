"""The accounting service: stores events, validates and prices usage, and adds it up."""
