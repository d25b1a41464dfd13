name: fix-issue
description: Plans a fix, makes it, checks it, and asks before it opens a pull request.
inputs:
  pace: {default: quick, description: "Type slow, and it runs for a quarter of an hour"}
nodes:
  - id: plan
    call: stand_in:agent
    with: {model: claude-opus-4-6, reply: "Use the shop's time zone in order_day."}
  - id: implement
    depends_on: [plan]
    call: stand_in:agent
    with: {edits: true, long: true, reply: "order_day now uses the shop's time zone."}
  - id: tests
    depends_on: [implement]
    bash: echo "214 passed in 8.31s"
  - id: review
    depends_on: [implement]
    call: stand_in:agent
    with: {reply: "order_day used the server's time zone, and now uses the shop's. Stored reports keep their old days."}
  - id: sign-off
    depends_on: [tests, review]
    approval: {message: Open a pull request with this fix?}
  - id: open-pr
    depends_on: [sign-off]
    bash: echo "Would open a pull request."
