"""Brings the history of other tools into the ledger."""
