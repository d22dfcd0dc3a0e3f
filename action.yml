name: devcheck
description: Run a training for a few steps on virtual GPUs, and fail on a multi-device fault
inputs:
  command:
    description: The job, such as `torchrun --nproc-per-node 2 train.py`
    required: true
  virtual-gpus:
    description: How many; empty on a runner with real GPUs
    default: "2"
  steps:
    description: End the job after so many optimizer steps; empty to let it finish
    default: "20"
  strict:
    description: Whether warnings fail the step too
    default: "false"
runs:
  using: composite
  steps:
    - name: Install devcheck beside the job's torch
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Watch the job
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        GPUS: ${{ inputs.virtual-gpus }}
        STEPS: ${{ inputs.steps }}
        STRICT: ${{ inputs.strict == 'true' && '--strict' || '' }}
      run: >-
        python -m devcheck watch --stop-after 10 ${GPUS:+--virtual-gpus "$GPUS"} ${STEPS:+--steps "$STEPS"} ${STRICT:+"$STRICT"}
        -- bash -c "$COMMAND"
