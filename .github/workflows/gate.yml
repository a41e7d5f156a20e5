name: gate

# Not pull_request_target: GitHub blocks it in public repositories by default, and it would run a
# fork's code with the default branch's trust. A fork can edit this file; see docs/gate.md.
on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: gate-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  # An approval covers one run, a run measures one commit, and each push starts a new run.
  approval:
    name: approve ${{ github.event.pull_request.head.sha }}
    if: github.event.pull_request.head.repo.full_name != github.repository
    runs-on: ubuntu-latest
    environment: gpu-for-forks
    permissions:
      actions: read
    steps:
      - name: Fail unless someone approved, since an environment without reviewers does not wait
        run: |
          approvals=$(gh api "repos/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID/approvals" \
            --jq 'map(select(.state == "approved")) | length')
          if ! [ "$approvals" -gt 0 ]; then
            echo "::error::Give the environment gpu-for-forks required reviewers; see docs/gate.md."
            exit 1
          fi
        env:
          GH_TOKEN: ${{ github.token }}

  measure:
    needs: approval
    if: >-
      !cancelled() && (needs.approval.result == 'success' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ github.event.pull_request.head.sha }} # not the branch, which may have moved
          fetch-depth: 0
          persist-credentials: false
      - name: Measure the pull request against where it branched off
        run: |
          mkdir -p results/gate
          make .venv/.dev
          .venv/bin/pytest tests/perf --gate-against "$(git merge-base "$BASE" HEAD)" \
            --gate-summary results/gate/summary.md --benchmark-json results/gate/gate.json \
            --junitxml results/gate/gate.xml || status=$?
          if [ "${status:-0}" -eq 125 ]; then
            echo "::error::The gate could not tell, since the GPU was disturbed. Run this job again."
          fi
          exit "${status:-0}"
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
      - name: Publish the summary
        if: always()
        run: |
          { cat results/gate/summary.md || echo "The gate did not run; see the log."; } \
            >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: gate-reports
          path: results/gate

  # The check to require. GitHub counts a skipped job as passed, so this one runs whatever happened.
  gpu:
    needs: [approval, measure]
    if: always()
    runs-on: ubuntu-latest
    steps:
      - name: Fail unless the pull request was measured and passed
        run: |
          if [ "$MEASURE" != success ]; then
            echo "::error::The gate did not pass. approval: $APPROVAL, measure: $MEASURE."
            exit 1
          fi
        env:
          APPROVAL: ${{ needs.approval.result }}
          MEASURE: ${{ needs.measure.result }}
