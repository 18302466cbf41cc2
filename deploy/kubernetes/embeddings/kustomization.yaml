# An embedding model or a reranker, in pods of its own, so that it scales apart from the one that generates.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenloom-embeddings
resources:
  - ../base
# A text runs for a single step, so the autoscaler's gauges would say little about the load.
replicas:
  - name: tokenloom
    count: 2
images:
  - name: tokenloom
    newName: registry.example.com/tokenloom
    newTag: cpu
configMapGenerator:
  - name: tokenloom
    behavior: merge
    literals:
      - TOKENLOOM_MODEL=sentence-transformers/all-MiniLM-L6-v2
patches:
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
                  requests: {cpu: "2", memory: 2Gi}
                  limits: {cpu: "2", memory: 2Gi}
