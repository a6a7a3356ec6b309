{{- if include "narrowcast.replicated" . }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "narrowcast.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "narrowcast.selector" . | nindent 6 }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "narrowcast.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "narrowcast.name" . }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: narrowcast_queue_depth}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.queueDepth }}}
  behavior:
    # Queues empty as soon as there are just enough replicas, so an empty one does not mean many too many.
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
