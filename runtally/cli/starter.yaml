name: change
description: Plan a change, make it, then test and review it.
provider: {provider}
model: medium

# For the whole run, resumes included. `--max-cost` replaces it.
budget:
  max_cost_usd: 5

nodes:
  # Without a message the agents would be paid to guess.
  - id: request
    bash: |
      if [ -z "$ARGUMENTS" ]; then
        echo 'say what to change, in a new run: runtally run change "..."' >&2
        exit 1
      fi

  - id: plan
    depends_on: [request]
    prompt: |
      Read this project and plan the change below. Name the files to edit and the tests to add.
      Edit nothing yet, and answer with the plan alone.

      $ARGUMENTS

  - id: implement
    depends_on: [plan]
    context: fresh
    prompt: |
      Make this change:

      $ARGUMENTS

      Follow this plan:

      $plan.output

      Install the project's dependencies if they are missing, get its tests to pass, and commit
      your work to the current branch. Do not push.

  - id: test
    depends_on: [implement]
    timeout: 1800000 # ms
    bash: |
      {test}

  # It runs beside the tests. If they fail it is stopped, and what it had spent is still counted.
  - id: review
    depends_on: [implement]
    superseded_by: [test]
    prompt: |
      The latest commits on this branch should make the change below. Review them without editing
      anything. List the faults, most serious first, or say that there are none.

      $ARGUMENTS

returns: review
