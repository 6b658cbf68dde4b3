# Optional: lets a Prometheus Operator scrape Lorimer's pods. kubectl apply -n NAMESPACE -k manifests/monitoring
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - network.yaml
  - pod-monitor.yaml
