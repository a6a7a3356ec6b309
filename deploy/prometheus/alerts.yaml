groups:
  - name: narrowcast
    rules:
      - alert: NarrowcastDown
        expr: up{job="narrowcast"} == 0 or absent(up{job="narrowcast"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus cannot reach {{ or $labels.instance \"any replica\" }}"

      # Callers' own mistakes do not count.
      - alert: NarrowcastErrors
        expr: |
          sum by (namespace, model, precision) (
            rate(narrowcast_requests_total{code=~"INTERNAL|UNAVAILABLE|DATA_LOSS"}[5m]))
          / sum by (namespace, model, precision) (rate(narrowcast_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }}:{{ $labels.precision }} fails {{ $value | humanizePercentage }} of requests"

      - alert: NarrowcastOverloaded
        expr: |
          sum by (namespace, model) (
            rate(narrowcast_requests_total{code=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
          / sum by (namespace, model) (rate(narrowcast_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} sheds {{ $value | humanizePercentage }} of requests: add replicas"

      - alert: NarrowcastQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model, le) (rate(narrowcast_queue_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of requests for {{ $labels.model }} wait more than a second for a predictor"

      - alert: NarrowcastDrifting
        expr: |
          max by (namespace, model, version, precision) (
            narrowcast_live_error > narrowcast_tolerance and narrowcast_loaded == 1 unless narrowcast_demoted == 1)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }}:{{ $labels.precision }} version {{ $labels.version }} is over its tolerance on live traffic"

      - alert: NarrowcastDemoted
        expr: max by (namespace, model, version, precision) (narrowcast_demoted) == 1
        labels:
          severity: warning
        annotations:
          summary: "fp32 answers for {{ $labels.model }}:{{ $labels.precision }} version {{ $labels.version }}: upload it with samples from live traffic"

      - alert: NarrowcastGpuMemoryFull
        expr: narrowcast_gpu_memory_used_bytes / narrowcast_gpu_memory_total_bytes > 0.95
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} has used {{ $value | humanizePercentage }} of its memory"
