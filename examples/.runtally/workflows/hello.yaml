name: hello
description: Greets someone. It calls no model, and its usage is sample data.

worktree:
  enabled: false

inputs:
  name:
    description: Whom to greet.
    default: world

nodes:
  - id: greet
    bash: |
      echo '{"model": "claude-sonnet-4-6", "input_tokens": 10, "output_tokens": 2}' >> "$RUNTALLY_USAGE_FILE"
      echo "Hello, $INPUTS_NAME"
