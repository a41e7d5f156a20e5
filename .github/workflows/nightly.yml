name: nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Two runs on one card would slow each other down.
concurrency: gpu

jobs:
  nightly: # not gpu, or a run on a branch would stand in for the required check of gate.yml
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - run: .ci/nightly results/nightly
      - name: Publish the summary
        if: always()
        run: cat results/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        id: reports
        if: always()
        with:
          name: nightly-reports
          path: results/nightly
      - name: Link the pictures
        if: always() && steps.reports.outputs.artifact-url
        run: printf '\n[Reports, history and pictures](%s)\n' "$URL" >> "$GITHUB_STEP_SUMMARY"
        env:
          URL: ${{ steps.reports.outputs.artifact-url }}
