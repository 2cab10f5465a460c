# A hundred GPUs, and a hundred long tasks that ten nodes submit unevenly at one moment. Each node
# decides from its own view of the others, so several send work to the same free GPUs.
#
#   shoal simulate hundred-gpus.yaml                  Full nodes pass it on: one task to a GPU.
#   shoal simulate hundred-gpus.yaml --no-spillback   It waits where it landed, beside idle GPUs.
spillback: true

nodes:
  - {name: gpu, count: 10, resources: {GPU: 10}}

jobs:
  - name: train
    work:
      - &train {name: from gpu-1, tasks: 40, from: gpu-1, resources: {GPU: 1}, duration: 10m}
      - {<<: *train, name: from gpu-2, tasks: 25, from: gpu-2}
      - {<<: *train, name: from gpu-3, tasks: 15, from: gpu-3}
      - {<<: *train, name: from gpu-4, tasks: 8, from: gpu-4}
      - {<<: *train, name: from gpu-5, tasks: 5, from: gpu-5}
      - {<<: *train, name: from gpu-6, tasks: 3, from: gpu-6}
      - {<<: *train, name: from gpu-7, tasks: 1, from: gpu-7}
      - {<<: *train, name: from gpu-8, tasks: 1, from: gpu-8}
      - {<<: *train, name: from gpu-9, tasks: 1, from: gpu-9}
      - {<<: *train, name: from gpu-10, tasks: 1, from: gpu-10}
