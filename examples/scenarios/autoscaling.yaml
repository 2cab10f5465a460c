# Spot nodes run out, so on-demand ones take the rest. Only the training gets a GPU node.
idle_timeout_minutes: 5
available_node_types:
  spot:
    resources: {CPU: 16}
    labels: {market: spot}
    max_workers: 2
    cost: 0.25
    startup: 90s
  on-demand:
    resources: {CPU: 16}
    labels: {market: on-demand}
    max_workers: 2
    cost: 0.70
    startup: 90s
  gpu:
    resources: {CPU: 8, GPU: 4}
    max_workers: 2
    cost: 12
    startup: 4m
jobs:
  - name: etl
    work:
      - name: clean
        tasks: 128
        duration: 30m
        label_selector: {market: spot}
        fallback_strategy: [{label_selector: {market: on-demand}}]
  - name: model
    work:
      - {name: train, groups: 1, bundles: [{GPU: 2}, {GPU: 2}], at: 1h, duration: 2h}
