apiVersion: v1
kind: ServiceAccount
metadata:
  name: lorimer
---
# No exec and no Secrets: a rollout pod calls its stage, and credentials arrive as a volume.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lorimer
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, patch, delete, deletecollection]
  - apiGroups: [""]
    resources: [pods/log] # to keep a model server's log
    verbs: [get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    resourceNames: [lorimer-harnesses]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames: [lorimer-sandbox, lorimer-egress-agent, lorimer-egress-verifier]
    verbs: [get]
  - apiGroups: [argoproj.io]
    resources: [workflows] # to see whether a run is over, for its janitor and for the next run of its series
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lorimer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lorimer
subjects:
  - kind: ServiceAccount
    name: lorimer
