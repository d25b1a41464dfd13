"""The stated limits on workflow files. Each is far above anything real."""

MAX_FILE_BYTES = 4 << 20
MAX_BUNDLE_BYTES = 16 << 20
MAX_FILES = 2000
MAX_YAML_VALUES = 500_000
MAX_YAML_DEPTH = 64
# What a file's aliases may add to it, in characters.
MAX_ALIAS_EXPANSION = 16 << 20
# With includes copied in, and the bodies of groups.
MAX_NODES = 20_000
MAX_DEPENDENCIES = 500_000
# In characters: all nodes, each with its command file.
MAX_NODE_TEXT = 64 << 20
MAX_INCLUDE_DEPTH = 3
