apiVersion: apps/v1
kind: Deployment
metadata:
  name: cloison
spec:
  replicas: 2
  strategy:
    # The sandboxes of a pod that stops need room on another.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: cloison}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cloison}
    spec:
      # The time in which to pause every sandbox and send it to the registry.
      terminationGracePeriodSeconds: 600
      # Supervisors are detached, so the pod's first process must reap them.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # The default profiles forbid the namespaces of a sandbox's jail.
        seccompProfile: {type: Unconfined}
        appArmorProfile: {type: Unconfined}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: cloison}
      containers:
        - name: serve
          image: localhost/cloison
          args:
            - serve
            - --root=/tmp/state
            - --listen=$(POD_IP):49980
            - --insecure
            - --url=http://cloison.$(NAMESPACE).svc:49980
            - --key-file=/etc/cloison/key
            - --peer=cloison-peers.$(NAMESPACE).svc:49981
            - --peer-listen=$(POD_IP):49981
            - --peer-key-file=/etc/cloison/peer-key
            - --registry=$(REGISTRY)
            - --max-sandboxes=$(MAX_SANDBOXES)
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: REGISTRY, valueFrom: {secretKeyRef: {name: cloison, key: registry}}}
            - {name: MAX_SANDBOXES, value: "100"}
            - {name: HOME, value: /data}
            # The Secret may have a config.json, with the login to the registry.
            - {name: DOCKER_CONFIG, value: /etc/cloison}
          ports:
            - {name: http, containerPort: 49980}
            - {name: peers, containerPort: 49981}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # The Service and DNS drop the pod meanwhile.
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: 500m, memory: 4Gi}
            # It binds all of the pod's sandboxes together.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/cloison, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: secret, secret: {secretName: cloison, defaultMode: 0440}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {medium: Memory}}
