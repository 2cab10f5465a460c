"""Where nodes come from: this machine, others over SSH, Kubernetes or Slurm.

`cluster_file` reads a cluster.yaml, and `deployments` turns it into the `Deployment` of the
provider that it names. `base` has the interface that each provider implements.
"""
