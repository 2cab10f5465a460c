"""A Kubernetes pod for each node, the head included."""

from shoal.providers.kubernetes.deployment import KubernetesDeployment

DEPLOYMENT = KubernetesDeployment
