"""What both servers need, once: serving, access, health, logging, databases and migrations."""

import runtally_api  # noqa: F401  (it turns gRPC's fork support off, before gRPC is loaded)
