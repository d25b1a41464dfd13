# Save as .github/workflows/nightly.yml. The variable RUNTALLY_REPOSITORY is the URL of runtally's source.
name: nightly
on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install runtally
        env:
          SOURCE: ${{ vars.RUNTALLY_REPOSITORY }}
        run: pipx install "runtally[claude] @ git+$SOURCE"
      - name: Run
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          # Background processes end with the job, so wait for notices.
          RUNTALLY_NOTIFY_WAIT: "60"
        run: runtally run nightly --no-worktree --max-cost 5
      - name: Summary
        if: always()
        run: runtally report last >> "$GITHUB_STEP_SUMMARY"
