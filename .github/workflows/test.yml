name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    container:
      image: debian:12
      # The tests trace processes, and make namespaces and network interfaces.
      options: >-
        --init --shm-size 2g --cap-add SYS_PTRACE --cap-add SYS_ADMIN --cap-add NET_ADMIN
        --security-opt seccomp=unconfined --security-opt apparmor=unconfined
    steps:
      # Before the checkout, which makes no repository without git.
      - name: Install git
        run: |
          apt-get update -qq
          apt-get install -qq -y --no-install-recommends ca-certificates git python3
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          post-cleanup: none
      - run: .ci/run

  # The action, as another project would use it.
  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install a stock program
        run: sudo apt-get update -qq && sudo apt-get install -qq -y --no-install-recommends ibverbs-utils
      - uses: ./
        with:
          nic: mlx5
          preload: true
      - run: anyverbs doctor
      - run: ibv_devinfo -d mlx5_0
