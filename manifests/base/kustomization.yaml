# What Lorimer needs in the namespace where its runs happen, whichever orchestrator starts them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - network.yaml
