# Add any label that your Prometheus's podMonitorSelector asks for, such as `release`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lorimer
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lorimer
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [stage, trainer, engine]}
  podMetricsEndpoints:
    - path: /metrics
      interval: 15s
      # A Kubeflow task cannot declare a port, so each pod's own container is scraped by number.
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: main|stage|trainer|engine
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: ([^:]+)
          replacement: $1:24690
          targetLabel: __address__
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: (.*:.*)
          replacement: "[$1]:24690"
          targetLabel: __address__
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
