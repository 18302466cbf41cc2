apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenloom
resources:
  - ../base
components:
  - ../autoscaling
images:
  - name: tokenloom
    newName: registry.example.com/tokenloom
    newTag: cpu
configMapGenerator:
  - name: tokenloom
    behavior: merge
    literals:
      - TOKENLOOM_MAX_RUNNING=16
patches:
  # The server takes its thread count and its cache size from these limits.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenloom
      spec:
        template:
          spec:
            containers:
              - name: tokenloom
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 4Gi}
