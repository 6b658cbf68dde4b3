# Optional: a ceiling for the whole namespace. Edit it, then: kubectl apply -n NAMESPACE -k manifests/quota
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - quota.yaml
