"""Starting the processes of an attempt, and making sure that they end."""

# Each executor has a variable of its own, so a run inside a node adds a mark and hides none.
MARK_PREFIX = "RUNTALLY_MARK_"
USAGE_FILE_VARIABLE = "RUNTALLY_USAGE_FILE"
