name: throughput
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read
  id-token: write

jobs:
  throughput:
    # A pull request from a fork gets no OIDC token.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PYTEST_S3_BUCKET: my-bucket
      PYTEST_S3_MAX_TRANSFER: 20GB # all that one run may read; hosted runners pay egress for it
      PYTEST_ADDOPTS: >-
        -m throughput --benchmark-compare --throughput-max-regression=10%
        --throughput-markdown=throughput.md --throughput-html=throughput.html
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt # with pytest-s3throughput[html] in it
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: arn:aws:iam::111122223333:role/throughput-tests
          aws-region: us-east-1
      - uses: actions/cache/restore@v4
        with:
          path: .benchmarks
          key: throughput-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: throughput-

      - name: Compare with main
        if: github.event_name == 'pull_request'
        run: pytest
      - name: Compare, and save a baseline
        if: github.event_name == 'push'
        run: pytest --benchmark-autosave

      - uses: actions/cache/save@v4
        if: ${{ !cancelled() && github.event_name == 'push' }}
        with:
          path: .benchmarks
          key: throughput-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        run: cat throughput.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: throughput-report
          path: throughput.html
