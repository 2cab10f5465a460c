cluster_name: research
provider:
  type: kubernetes
  namespace: ml
  image: example.com/team/shoal:1
max_workers: 40
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # It runs no work, whatever its pod requests.
    node_config:
      spec:
        containers:
          - resources:
              requests: {cpu: 2, memory: 8Gi}
  cpu:
    max_workers: 32
    node_config:
      spec:
        containers:
          - resources:
              limits: {cpu: 8, memory: 32Gi}
  l4:
    labels: {ray.io/availability-zone: us-central1-a}
    max_workers: 8
    node_config:
      spec:
        nodeSelector: {cloud.google.com/gke-accelerator: nvidia-l4}
        containers:
          - resources:
              limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
