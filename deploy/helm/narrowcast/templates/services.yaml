apiVersion: v1
kind: Service
metadata:
  {{- include "narrowcast.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "narrowcast.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
---
# A gRPC client keeps one connection, which the Service above pins to one pod. This one lists every pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "narrowcast.name" . }}-replicas
  labels:
    {{- include "narrowcast.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "narrowcast.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
