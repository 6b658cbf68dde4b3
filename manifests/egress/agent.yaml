# What an agent may reach, unless the task says no-network. Edit the rules, keep the name, and apply it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lorimer-egress-agent
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: sandbox
      lorimer/egress: agent
  policyTypes: [Egress]
  egress:
    - to: [{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: kube-system } } }]
      ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - to: [{ ipBlock: { cidr: 192.0.2.10/32 } }] # your package mirror
      ports: [{ port: 443 }]
