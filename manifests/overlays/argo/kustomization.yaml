# For a namespace that Argo Workflows watches: kubectl apply -n NAMESPACE -k manifests/overlays/argo
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  # Argo's executor reports each step's outputs under the pod's account.
  - target: { kind: Role, name: lorimer }
    patch: |
      - op: add
        path: /rules/-
        value: { apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch] }
