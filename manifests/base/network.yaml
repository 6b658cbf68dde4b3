# A rollout pod reaches the gateway, in its stage's pod, and nothing else: not DNS, the store or the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lorimer-sandbox
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lorimer
      app.kubernetes.io/component: sandbox
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: lorimer
              app.kubernetes.io/component: stage
      ports:
        - port: 24680 # model calls
        - port: 24681 # commands and their output
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lorimer-engine
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lorimer
      app.kubernetes.io/component: engine
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: lorimer
            matchExpressions: # on any port, since NCCL picks its own
              - {key: app.kubernetes.io/component, operator: In, values: [stage, engine]}
---
# A trainer's ranks trust whoever reaches them. The first is in its stage's pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lorimer-trainer
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lorimer
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [stage, trainer]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: lorimer
