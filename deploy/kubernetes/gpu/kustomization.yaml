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
    newTag: cuda
configMapGenerator:
  - name: tokenloom
    behavior: merge
    literals:
      - TOKENLOOM_MAX_RUNNING=256
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenloom
      spec:
        # There may be no spare GPU for a new pod until an old one has gone.
        strategy:
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: tokenloom
                resources:
                  requests: {cpu: "4", memory: 32Gi}
                  limits: {memory: 32Gi, nvidia.com/gpu: "1"}
  - target:
      kind: ScaledObject
    patch: |
      - {op: replace, path: /spec/triggers/1/metadata/threshold, value: "192"}
