apiVersion: 1
providers:
  - name: detectd
    type: file
    options:
      path: /etc/grafana/dashboards
