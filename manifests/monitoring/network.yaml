# Prometheus may reach the metrics' port, and no other. Name the namespace in which it runs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lorimer-metrics
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lorimer
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [stage, trainer, engine]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 24690
