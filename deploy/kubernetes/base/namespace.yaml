apiVersion: v1
kind: Namespace
metadata:
  name: tokenloom
  labels:
    pod-security.kubernetes.io/enforce: restricted
