{{- if and (include "narrowcast.tokenSecret" .) (not .Values.tokens.existingSecret) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "narrowcast.metadata" . | nindent 2 }}
data:
  {{- range $role, $token := pick .Values.tokens "admin" "infer" }}
  {{- if $token }}
  NARROWCAST_{{ upper $role }}_TOKEN: {{ include "narrowcast.text" $token | b64enc | quote }}
  {{- end }}
  {{- end }}
{{- end }}
