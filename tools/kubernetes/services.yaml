# For clients.
apiVersion: v1
kind: Service
metadata:
  name: cloison
spec:
  selector: {app.kubernetes.io/name: cloison}
  ports:
    - {name: http, port: 49980, targetPort: http}
---
# Its name has the address of each pod that is ready. That is the list of replicas.
apiVersion: v1
kind: Service
metadata:
  name: cloison-peers
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: cloison}
  ports:
    - {name: peers, port: 49981, targetPort: peers}
