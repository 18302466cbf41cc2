apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenloom
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom
