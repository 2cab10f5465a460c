# Four teams on one small cluster: weights, a quota, an urgent gang, and a typo.
nodes:
  - {name: cpu, count: 3, resources: {CPU: 8}, labels: {zone: a}}
  - {name: gpu, resources: {CPU: 8, GPU: 4}, labels: {zone: b}}

jobs:
  - name: etl
    weight: 3
    work:
      - {name: clean, tasks: 600, duration: [20s, 40s]}
  - name: reports
    work:
      - {name: render, tasks: 300, duration: [20s, 40s], from: cpu-2}
      - {name: export, tasks: 5, duration: 1m, label_selector: {zoen: a}}
  - name: sweep
    quota: {GPU: 2}
    work:
      - {name: trial, tasks: 12, resources: {GPU: 1}, duration: 2m, preemptible: true}
  - name: release
    priority: 10
    work:
      - name: train
        groups: 1
        bundles: [{GPU: 2, CPU: 2}, {GPU: 2, CPU: 2}]
        at: 3m
        duration: 4m
