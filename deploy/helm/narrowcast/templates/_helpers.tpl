{{- define "narrowcast.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) }}
{{- $name | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "narrowcast.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "narrowcast.labels" -}}
{{ include "narrowcast.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Ends in the labels, so that a template can add its own. */}}
{{- define "narrowcast.metadata" -}}
name: {{ include "narrowcast.name" . }}
labels:
  {{- include "narrowcast.labels" . | nindent 2 }}
{{- end }}

{{/* A values file's numbers are floats, and Go would print 2000000000 as 2e+09. */}}
{{- define "narrowcast.text" -}}
{{- if kindIs "float64" . }}{{ toJson . }}{{ else if not (kindIs "invalid" .) }}{{ . }}{{ end }}
{{- end }}

{{- define "narrowcast.replicated" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end }}
{{- end }}

{{- define "narrowcast.tokenSecret" -}}
{{- if .Values.tokens.existingSecret }}{{ .Values.tokens.existingSecret }}
{{- else if or .Values.tokens.admin .Values.tokens.infer }}{{ include "narrowcast.name" . }}
{{- end }}
{{- end }}
