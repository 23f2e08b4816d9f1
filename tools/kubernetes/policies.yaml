apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cloison
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: cloison}
---
# The peer key guards the port of the replicas. This keeps strangers from taking up its connections.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cloison
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: cloison}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
    - ports: [{port: peers}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: cloison}
