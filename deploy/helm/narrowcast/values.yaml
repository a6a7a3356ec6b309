image:
  repository: narrowcast  # build it from the Dockerfile, and push it where your cluster can pull it
  tag: ""  # the chart's appVersion, followed by the suffix
  suffix: ""
  pullSecrets: []

replicas: 1  # more than one needs store.url

# More arguments for `narrowcast serve`, such as [minilm=s3://models/minilm/model.onnx, --precision=auto].
args: []
device: cpu
env: {}
drainSeconds: 25

store:
  url: ""  # s3://BUCKET/PREFIX; without it, the store is a volume
  credentialsSecret: ""  # a Secret of AWS_* variables
  volume:
    size: 20Gi
    storageClass: ""

# Without an admin token the registry is read-only; without an inference token anyone in the cluster can infer.
tokens:
  existingSecret: ""  # with the key NARROWCAST_ADMIN_TOKEN, NARROWCAST_INFER_TOKEN, or both
  admin: ""
  infer: ""

tls:
  secret: ""  # with tls.crt and tls.key
  mutual: false  # requires client certificates signed by that Secret's ca.crt

# The server sizes its threads from the CPU limit. Converting a model takes a few times its size in memory.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {cpu: "2", memory: 4Gi}
scratchSize: 20Gi  # /tmp: downloads, and over S3 also uploads, conversions and the file cache

autoscaling:
  enabled: false  # needs store.url, and an adapter that serves narrowcast_queue_depth as a pod metric
  minReplicas: 2
  maxReplicas: 8
  queueDepth: 4  # waiting requests per replica

monitoring:
  serviceMonitor: false
  labels: {}  # what your Prometheus selects ServiceMonitors and rules by
  rules: ""  # --set-file monitoring.rules=deploy/prometheus/alerts.yaml
  dashboard: ""  # --set-file monitoring.dashboard=deploy/grafana/dashboard.json

serviceAccountName: ""
nodeSelector: {}
tolerations: []
affinity: {}
