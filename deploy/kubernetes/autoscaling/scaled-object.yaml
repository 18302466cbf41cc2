apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tokenloom
spec:
  scaleTargetRef:
    name: tokenloom
  # Never zero: the gauges come from the pods, so nothing would ask for the first one.
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod is slow to start, and the queue stays long until it has.
        scaleUp:
          policies:
            - type: Pods
              value: 2
              periodSeconds: 120
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - type: Pods
              value: 1
              periodSeconds: 120
  # Each trigger asks for (query / threshold) replicas, and the larger wins.
  triggers:
    - name: waiting
      type: prometheus
      metadata:
        serverAddress: &prometheus http://prometheus-server.monitoring.svc
        query: sum(avg_over_time(tokenloom_num_requests_waiting{namespace="tokenloom"}[2m]))
        threshold: "4"
        ignoreNullValues: "false"
    # With enough replicas the queue is empty, and that alone would take them away again.
    - name: running
      type: prometheus
      metadata:
        serverAddress: *prometheus
        query: sum(avg_over_time(tokenloom_num_requests_running{namespace="tokenloom"}[2m]))
        threshold: "12" # three quarters of TOKENLOOM_MAX_RUNNING
        ignoreNullValues: "false"
