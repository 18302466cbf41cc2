# Answers requests.jsonl on the claim named tokenloom-batch. After an eviction, the next pod goes on where this stopped.
apiVersion: batch/v1
kind: Job
metadata:
  name: tokenloom-batch
  namespace: tokenloom
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: tokenloom
          image: registry.example.com/tokenloom:cpu
          args: [batch, HuggingFaceTB/SmolLM2-135M-Instruct, --input=/data/requests.jsonl, --output=/data/results.jsonl]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: tokenloom-batch
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
