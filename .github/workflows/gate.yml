name: gate

# With pull_request, a fork would bring its own version of this file. This job gets no secret,
# uses no cache, and its token only reads.
on:
  pull_request_target:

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

  gpu:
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
          allow-unsafe-pr-checkout: true # a fork's commit was approved above
      - name: Measure the pull request against where it branched off
        run: |
          mkdir -p results/gate
          make .venv/.dev
          .venv/bin/pytest tests/perf --gate-against "$(git merge-base "$BASE" HEAD)" \
            --gate-summary results/gate/summary.md --benchmark-json results/gate/gate.json \
            --junitxml results/gate/gate.xml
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
