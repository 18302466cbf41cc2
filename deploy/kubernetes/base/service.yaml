apiVersion: v1
kind: Service
metadata:
  name: tokenloom
spec:
  ports:
    - name: http
      port: 80
      targetPort: http
