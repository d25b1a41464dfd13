"""The tables, and the transactions that read and write them."""
