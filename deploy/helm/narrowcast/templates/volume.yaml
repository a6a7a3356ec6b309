{{- if not .Values.store.url }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "narrowcast.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # uninstalling must not delete the models
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.store.volume.size }}
{{- end }}
