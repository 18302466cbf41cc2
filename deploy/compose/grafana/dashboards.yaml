apiVersion: 1
providers:
  - name: tokenloom
    type: file
    options:
      path: /etc/dashboards
