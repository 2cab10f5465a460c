cluster_name: research
provider:
  type: slurm
max_workers: 20
available_node_types:
  cpu:
    resources: {CPU: 32}
    node_config: {partition: batch, time: 4:00:00, mem: 120G}
  a100:
    resources: {CPU: 16, GPU: 4}
    labels: {ray.io/accelerator-type: A100}
    max_workers: 4
    node_config:
      partition: gpu
      gres: gpu:a100:4
      time: 12:00:00
      drain_seconds: 600
      options: [--exclusive]
