name: Set up anyverbs
description: Installs anyverbs, a software RDMA NIC, for the later steps of a Linux job.

inputs:
  package:
    description: >-
      The path of an archive (.tar.gz) or a wheel (.whl) made by `./dev release`. Without one, anyverbs is built from
      the action's own source, and the result is cached.
    default: ""
  nic:
    description: The kind of each device, with commas between. The kinds are generic (the default), mlx5 and efa.
    default: ""
  link:
    description: The link layer, which is infiniband (the default) or ethernet.
    default: ""
  fabric:
    description: The name of the fabric. By default it is a new one, which no other job on the machine shares.
    default: ""
  preload:
    description: If true, every program of the later steps sees the software NIC without `anyverbs run`.
    default: "false"

outputs:
  prefix:
    description: The folder that holds the installation.
    value: ${{ steps.plan.outputs.prefix }}
  fabric:
    description: The name of the job's fabric.
    value: ${{ steps.activate.outputs.fabric }}

runs:
  using: composite
  steps:
    - name: Check the inputs
      id: plan
      shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_PRELOAD: ${{ inputs.preload }}
      run: bash "$GITHUB_ACTION_PATH/.ci/action.sh" plan
    - name: Look for an earlier build
      id: cache
      if: inputs.package == ''
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.plan.outputs.prefix }}
        key: ${{ steps.plan.outputs.cache-key }}
    - name: Install anyverbs
      shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
      run: bash "$GITHUB_ACTION_PATH/.ci/action.sh" install
    # Now, and not after the job, so that a job whose tests fail still leaves the build for the next.
    - name: Keep the build
      if: inputs.package == '' && steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.plan.outputs.prefix }}
        key: ${{ steps.plan.outputs.cache-key }}
    - name: Set up the later steps
      id: activate
      shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_NIC: ${{ inputs.nic }}
        INPUT_LINK: ${{ inputs.link }}
        INPUT_FABRIC: ${{ inputs.fabric }}
        INPUT_PRELOAD: ${{ inputs.preload }}
      run: bash "$GITHUB_ACTION_PATH/.ci/action.sh" activate
