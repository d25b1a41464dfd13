name: review-file
description: Reviews the file that its message names.
mutates_checkout: false
nodes:
  - id: read
    bash: |
      if [[ $ARGUMENTS == *.min.js ]]; then echo "$ARGUMENTS is minified" >&2; exit 1; fi
      echo "$ARGUMENTS"
  - id: review
    depends_on: [read]
    call: stand_in:agent
    with: {reply: Two small remarks on naming.}
