# `cloison serve` as several replicas. docs/use/replicas.md says what to add to this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, services.yaml, policies.yaml]
