apiVersion: v1
kind: Service
metadata:
  name: detectd
spec:
  selector: {app.kubernetes.io/name: detectd}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: detectd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: detectd}
  jobLabel: app.kubernetes.io/name # the alerts look for job="detectd", whatever the Service's name
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: detectd, key: api-key}
