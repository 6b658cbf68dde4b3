apiVersion: v1
kind: ResourceQuota
metadata:
  name: lorimer
spec:
  hard:
    pods: "300"
    requests.cpu: "256"
    requests.memory: 3Ti
    requests.nvidia.com/gpu: "32"
---
# Under a quota, a container with no requests is refused, and those that the orchestrator adds have none.
# There are no default limits: they would apply to the trainer too.
apiVersion: v1
kind: LimitRange
metadata:
  name: lorimer
spec:
  limits:
    - type: Container
      defaultRequest: { cpu: 10m, memory: 64Mi }
