# A RayCluster for KubeRay's operator that runs Shoal. See docs/deployment.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: head
            image: example.com/team/shoal:1
            resources: {limits: {cpu: "1", memory: 2Gi}}
  workerGroupSpecs:
    - groupName: spot
      minReplicas: 0
      maxReplicas: 4
      labels: {market: spot}
      template:
        spec:
          nodeSelector: {karpenter.sh/capacity-type: spot}
          containers:
            - name: worker
              image: example.com/team/shoal:1
              resources: {limits: {cpu: "2", memory: 4Gi}}
    - groupName: on-demand
      minReplicas: 0
      maxReplicas: 2
      labels: {market: on-demand}
      template:
        spec:
          containers:
            - name: worker
              image: example.com/team/shoal:1
              resources: {limits: {cpu: "2", memory: 4Gi}}
