name: release
description: Waits for a person's approval between two steps. It publishes nothing.

worktree:
  enabled: false

nodes:
  - id: notes
    bash: echo "1.2.0 fixes the date parser"

  - id: sign-off
    depends_on: [notes]
    approval:
      message: "Publish this? $notes.output"
      capture_response: true

  - id: publish
    depends_on: [sign-off]
    bash: echo "Would publish. The reviewer said $sign-off.output"
