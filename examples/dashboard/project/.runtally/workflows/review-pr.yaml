name: review-pr
description: Reviews each changed file in a sub-run, and sums up.
inputs:
  pace: {default: quick, description: "Type slow, and it runs for a quarter of an hour"}
nodes:
  - id: changed-files
    bash: echo '["cart.py", "checkout.py", "prices.py", "vendor.min.js"]'
  - id: security
    depends_on: [changed-files]
    call: stand_in:agent
    with: {model: claude-opus-4-6, long: true, reply: No new input reaches a query.}
  - id: files
    depends_on: [changed-files]
    workflow: review-file
    fan_out: {items: $changed-files.output}
  - id: docs
    depends_on: [changed-files]
    call: stand_in:agent
    with: {model: claude-haiku-4-5, long: true, reply: The guide needs a new section.}
  - id: summary
    depends_on: [security, files, docs]
    call: stand_in:agent
    with: {reply: "Ready to merge, once the guide has its new section."}
