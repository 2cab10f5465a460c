cluster_name: demo
max_workers: 6
idle_timeout_minutes: 1
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  spot:
    resources: {CPU: 4}
    labels: {market: spot}
    max_workers: 1
    cost: 0.05
  on-demand:
    resources: {CPU: 4}
    labels: {market: on-demand}
    max_workers: 4
    cost: 0.17
  gpu:
    resources: {CPU: 8, GPU: 1}
    labels: {ray.io/accelerator-type: L4}
    max_workers: 2
    cost: 0.80
