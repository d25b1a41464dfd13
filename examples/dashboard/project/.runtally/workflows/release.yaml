name: release
description: Writes the notes, and waits for the event ci-passed.
nodes:
  - id: notes
    call: stand_in:agent
    with: {model: claude-haiku-4-5, reply: "Gift cards, and a fix for refunds."}
  - id: ci
    depends_on: [notes]
    wait: {event: ci-passed, deadline_ms: 7200000}
  - id: publish
    depends_on: [ci]
    bash: echo "Would publish."
