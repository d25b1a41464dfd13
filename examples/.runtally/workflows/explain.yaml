name: explain
description: A real agent answers a question about the code, and a second checks.
provider: claude
model: medium

worktree:
  enabled: false

budget:
  max_cost_usd: 1

nodes:
  - id: answer
    allowed_tools: [Read, Grep, Glob]
    prompt: |
      Read the code in this directory and answer in a few sentences, naming the files you rely on.
      If no question follows, say what the project does.

      $ARGUMENTS

  - id: check
    depends_on: [answer]
    context: fresh
    allowed_tools: [Read, Grep, Glob]
    prompt: |
      Check each claim below against the code. Reply with the text alone, corrected where it is wrong.

      $answer.output
