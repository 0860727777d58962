name: Set up anyrdma
description: Puts anyrdma on the PATH, so that `anyrdma run -- COMMAND` gives a verbs program an RDMA device.

inputs:
  tarball:
    description: The path of a tarball from `make dist`, to use in place of compiling.
    default: ''

outputs:
  prefix:
    description: The directory that has bin/anyrdma.
    value: ${{ steps.locate.outputs.prefix }}

runs:
  using: composite
  steps:
    - id: locate
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/action" locate'
    - if: inputs.tarball == ''
      uses: actions/cache@v4
      with:
        path: ${{ steps.locate.outputs.prefix }}
        key: ${{ steps.locate.outputs.key }}
    - shell: bash
      env:
        TARBALL: ${{ inputs.tarball }}
      run: '"$GITHUB_ACTION_PATH/scripts/action" install "$TARBALL"'
