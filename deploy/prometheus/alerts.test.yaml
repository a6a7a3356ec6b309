# promtool test rules deploy/prometheus/alerts.test.yaml
# Each case has a series that must fire, and a near miss that must not.
rule_files:
  - alerts.yaml

tests:
  - name: a replica that stays down, and one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="narrowcast", instance="a"}', values: 1 0x5}
      - {series: 'up{job="narrowcast", instance="b"}', values: 1 1 1 0 0 1}
    alert_rule_test:
      - alertname: NarrowcastDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: narrowcast, instance: a}
            exp_annotations: {summary: Prometheus cannot reach a}

  - name: no replica at all
    interval: 1m
    alert_rule_test:
      - alertname: NarrowcastDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: narrowcast}
            exp_annotations: {summary: Prometheus cannot reach any replica}

  - name: the server's faults and overload, told apart from each other and from callers' mistakes
    interval: 1m
    input_series:
      - {series: 'narrowcast_requests_total{model="a", precision="bf16", code="OK"}', values: 0+90x20}
      - {series: 'narrowcast_requests_total{model="a", precision="bf16", code="INTERNAL"}', values: 0+10x20}
      - {series: 'narrowcast_requests_total{model="b", precision="int8", code="OK"}', values: 0+80x20}
      - {series: 'narrowcast_requests_total{model="b", precision="int8", code="RESOURCE_EXHAUSTED"}', values: 0+20x20}
      - {series: 'narrowcast_requests_total{model="c", precision="fp32", code="INVALID_ARGUMENT"}', values: 0+999x20}
      - {series: 'narrowcast_requests_total{model="c", precision="fp32", code="INTERNAL"}', values: 0+1x20}
    alert_rule_test:
      - alertname: NarrowcastErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: a, precision: bf16}
            exp_annotations: {summary: "a:bf16 fails 10% of requests"}
      - alertname: NarrowcastOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: b}
            exp_annotations: {summary: "b sheds 20% of requests: add replicas"}

  - name: long waits
    interval: 1m
    input_series:
      - {series: 'narrowcast_queue_duration_seconds_bucket{model="a", le="1.0"}', values: 0+90x20}
      - {series: 'narrowcast_queue_duration_seconds_bucket{model="a", le="2.5"}', values: 0+100x20}
      - {series: 'narrowcast_queue_duration_seconds_bucket{model="a", le="+Inf"}', values: 0+100x20}
      - {series: 'narrowcast_queue_duration_seconds_bucket{model="b", le="1.0"}', values: 0+97x20}
      - {series: 'narrowcast_queue_duration_seconds_bucket{model="b", le="2.5"}', values: 0+100x20}
      - {series: 'narrowcast_queue_duration_seconds_bucket{model="b", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: NarrowcastQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: Over 5% of requests for a wait more than a second for a predictor}

  - name: a variant that drifts, one within its tolerance, and one already demoted
    interval: 1m
    input_series:
      - {series: 'narrowcast_live_error{model="a", version="1", precision="bf16"}', values: 0.03x20}
      - {series: 'narrowcast_tolerance{model="a", version="1", precision="bf16"}', values: 0.02x20}
      - {series: 'narrowcast_loaded{model="a", version="1", precision="bf16"}', values: 1x20}
      - {series: 'narrowcast_demoted{model="a", version="1", precision="bf16"}', values: 0x20}
      - {series: 'narrowcast_live_error{model="a", version="1", precision="int8"}', values: 0.03x20}
      - {series: 'narrowcast_tolerance{model="a", version="1", precision="int8"}', values: 0.05x20}
      - {series: 'narrowcast_loaded{model="a", version="1", precision="int8"}', values: 1x20}
      - {series: 'narrowcast_live_error{model="b", version="2", precision="int8"}', values: 0.4x20}
      - {series: 'narrowcast_tolerance{model="b", version="2", precision="int8"}', values: 0.05x20}
      - {series: 'narrowcast_loaded{model="b", version="2", precision="int8"}', values: 1x20}
      - {series: 'narrowcast_demoted{model="b", version="2", precision="int8"}', values: 1x20}
    alert_rule_test:
      - alertname: NarrowcastDrifting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: a, version: "1", precision: bf16}
            exp_annotations: {summary: "a:bf16 version 1 is over its tolerance on live traffic"}
      - alertname: NarrowcastDemoted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, model: b, version: "2", precision: int8}
            exp_annotations: {summary: "fp32 answers for b:int8 version 2: upload it with samples from live traffic"}

  - name: a full GPU
    interval: 1m
    input_series:
      - {series: 'narrowcast_gpu_memory_used_bytes{instance="a", gpu="0"}', values: 98x20}
      - {series: 'narrowcast_gpu_memory_total_bytes{instance="a", gpu="0"}', values: 100x20}
      - {series: 'narrowcast_gpu_memory_used_bytes{instance="a", gpu="1"}', values: 90x20}
      - {series: 'narrowcast_gpu_memory_total_bytes{instance="a", gpu="1"}', values: 100x20}
    alert_rule_test:
      - alertname: NarrowcastGpuMemoryFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations: {summary: GPU 0 of a has used 98% of its memory}
