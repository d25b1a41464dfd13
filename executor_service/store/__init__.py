"""The executor's own database: runs, leases and the outbox."""
