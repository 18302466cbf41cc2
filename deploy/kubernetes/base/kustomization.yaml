apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
labels:
  - pairs:
      app.kubernetes.io/name: tokenloom
    includeSelectors: true
# Any flag of `tokenloom serve` can be added here or in an overlay. A change rolls the pods.
configMapGenerator:
  - name: tokenloom
    literals:
      - TOKENLOOM_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - TOKENLOOM_LOG_FORMAT=json
      - TOKENLOOM_SHUTDOWN_GRACE=60
      # Limits for each key, which each pod counts by itself.
      # - TOKENLOOM_KEY_MAX_REQUESTS=32
      # - TOKENLOOM_KEY_TOKENS_PER_MINUTE=100000
