apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm
spec:
  predictor:
    # Kubernetes would otherwise set NARROWCAST_* variables for any service whose name starts that way.
    enableServiceLinks: false
    model:
      runtime: narrowcast
      modelFormat:
        name: onnx
      protocolVersion: v2
      storageUri: s3://models/minilm
      env:
        - {name: NARROWCAST_PRECISION, value: auto}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
