name: upgrade-dependency
description: Migrates the code in a loop. Its tests fail once, and pass when it is resumed.
nodes:
  - id: read-changelog
    call: stand_in:agent
    with: {model: claude-haiku-4-5, reply: Three calls that we use have changed.}
  - id: migrate
    depends_on: [read-changelog]
    loop_group:
      max_iterations: 5
      until_bash: echo >> "$ARTIFACTS_DIR/rounds"; [ "$(wc -l < "$ARTIFACTS_DIR/rounds")" -ge 3 ]
      nodes:
        - id: edit
          call: stand_in:agent
          with: {edits: true, reply: One more call is migrated.}
  - id: tests
    depends_on: [migrate]
    bash: |
      echo '{"model": "claude-opus-4-6", "input_tokens": 61000, "output_tokens": 4200}' >> "$RUNTALLY_USAGE_FILE"
      if [ ! -e "$ARTIFACTS_DIR/tried" ]; then
        touch "$ARTIFACTS_DIR/tried"
        echo "test_refund: connection refused by the test database" >&2
        exit 1
      fi
      echo "214 passed in 8.31s"
