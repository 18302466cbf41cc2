apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom
spec:
  # No `replicas`: each apply would undo the autoscaler's choice.
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The preStop sleep, then TOKENLOOM_SHUTDOWN_GRACE, then time to exit.
      terminationGracePeriodSeconds: 75
      # Otherwise the Service's name puts TOKENLOOM_PORT=tcp://... in the environment, where it is read as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tokenloom
      containers:
        - name: tokenloom
          image: tokenloom
          ports:
            - name: http
              containerPort: 8000
          envFrom:
            - configMapRef:
                name: tokenloom
          env:
            - name: TOKENLOOM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: tokenloom
                  key: api-key
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: tokenloom
                  key: hf-token
                  optional: true
          # Twenty minutes to download and load the model.
          startupProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 240
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # Requests still arrive until every node has heard that the pod is leaving.
            preStop:
              sleep:
                seconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
