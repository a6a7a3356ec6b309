# KServe downloads an InferenceService's storageUri to /mnt/models, which must then hold model.onnx.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: narrowcast
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: onnx
      version: "1"
      autoSelect: false
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: narrowcast:0.1.0
      args:
        - serve
        - "{{.Name}}=/mnt/models/model.onnx"
        - --store=/tmp/store
        - --http-port=8080
        - --grpc-port=9000
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
