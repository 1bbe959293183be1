name: throughput
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      accept-slowdown:
        description: Save the nightly job's results as its new baseline, without comparing
        type: boolean
        default: false

jobs:
  # On the simulator. It needs no secret, so it runs for forks too.
  pull-request:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      pull-requests: write
    env:
      # The label lets any verdict pass. Thresholds and the audit still hold.
      ALLOW: ${{ contains(github.event.pull_request.labels.*.name, 'slowdown-accepted') && '--allow=regressed,inconclusive,incomparable' || '' }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # for the merge base
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt # with pytest-s3throughput[html] in it
      - name: Let each side write to a private overlay
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # For tests, run pytest -m throughput, and write --throughput-against and so on.
      - name: Compare with the base
        run: >-
          s3throughput check --against="origin/$GITHUB_BASE_REF" --budget=15min ${ALLOW:+"$ALLOW"}
          --markdown=throughput.md --html=throughput.html --source=sample-data
          -- python train.py --config big.yaml
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('throughput.md') != '' }}
        run: cat throughput.md >> "$GITHUB_STEP_SUMMARY"
      - name: Comment
        if: >-
          !cancelled() && hashFiles('throughput.md') != '' &&
          github.event.pull_request.head.repo.full_name == github.repository
        continue-on-error: true # Dependabot's token cannot write either
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          # Every workflow comments as github-actions[bot], so this tells our comment from theirs.
          MARKER: <!-- pytest-s3throughput -->
        shell: bash
        run: |
          limit=65000 # GitHub takes 65,536 characters, which leaves room for our own lines.
          {
            echo "$MARKER"
            if [ "$(wc -c < throughput.md)" -le "$limit" ]; then
              cat throughput.md
            else
              run="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
              printf 'This report is cut short. [The run](%s) has all of it.\n\n' "$run"
              head -c "$limit" throughput.md | sed '$d'
            fi
          } > comment.md
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours=".user.login == \"github-actions[bot]\" and (.body | startswith(\"$MARKER\"))"
          id=$(gh api "$issues/$NUMBER/comments" --paginate --jq ".[] | select($ours) | .id" | tail -n 1)
          if [ -n "$id" ]; then
            gh api "$issues/comments/$id" --method PATCH --field body=@comment.md --silent
          else
            gh api "$issues/$NUMBER/comments" --method POST --field body=@comment.md --silent
          fi
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: throughput-report
          path: throughput.html

  # Your tests on a real bucket, against the last saved run. Delete this job if you have none.
  nightly:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write
    env:
      PYTEST_ADDOPTS: -m throughput
      PYTEST_S3_BUCKET: my-bucket
      PYTEST_S3_MAX_TRANSFER: 20GB # all that one run may read; hosted runners pay egress for it
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: arn:aws:iam::111122223333:role/throughput-tests
          aws-region: us-east-1
      - uses: actions/cache/restore@v4
        with:
          path: .benchmarks
          key: throughput-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: throughput-
      - name: Compare with the last saved run
        if: ${{ !inputs.accept-slowdown }}
        run: >-
          pytest --benchmark-compare --benchmark-autosave --throughput-max-regression=10%
          --throughput-markdown=throughput.md
      - name: Save a new baseline
        if: inputs.accept-slowdown
        run: pytest --benchmark-autosave --throughput-markdown=throughput.md
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: .benchmarks
          key: throughput-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() && hashFiles('throughput.md') != '' }}
        run: cat throughput.md >> "$GITHUB_STEP_SUMMARY"
