# As the cpu overlay, but each pod offers all the models of models.toml. A change to that file rolls the pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenloom
resources:
  - ../cpu
configMapGenerator:
  - name: tokenloom
    behavior: merge
    literals:
      - TOKENLOOM_MODEL=
      - TOKENLOOM_MODELS_FILE=/etc/tokenloom/models.toml
  - name: tokenloom-models
    files:
      - models.toml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenloom
        namespace: tokenloom
      spec:
        template:
          spec:
            containers:
              - name: tokenloom
                volumeMounts:
                  - {name: models, mountPath: /etc/tokenloom, readOnly: true}
            volumes:
              - name: models
                configMap: {name: tokenloom-models}
