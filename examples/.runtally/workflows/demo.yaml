name: demo
description: Fails once and completes when resumed. Its usage is sample data.

# No model is called. Each script reports made-up counts, the way that a script which called a model
# would report real ones, and runtally prices them.
worktree:
  enabled: false

nodes:
  - id: plan
    bash: |
      echo '{"model": "claude-sonnet-4-6", "input_tokens": 40, "output_tokens": 4}' >> "$RUNTALLY_USAGE_FILE"
      echo "Rename the flag"

  - id: build
    depends_on: [plan]
    bash: |
      if [ ! -e "$ARTIFACTS_DIR/tried" ]; then
        touch "$ARTIFACTS_DIR/tried"
        echo "the first try always fails" >&2
        exit 1
      fi
      echo '{"model": "claude-sonnet-4-6", "input_tokens": 60, "output_tokens": 6}' >> "$RUNTALLY_USAGE_FILE"
      echo "Done: $plan.output (the usage below is sample data)"
