"""Running under KubeRay's operator, which makes the pods of a RayCluster.

`pod` and `probes` serve `ray start` in those pods. `sidecar` is `ray kuberay-autoscaler`, which
reads the RayCluster with `spec` and scales it with `provider`.
`idle_termination` ends one that nobody uses.
"""
