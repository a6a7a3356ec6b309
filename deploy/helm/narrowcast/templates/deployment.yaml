{{- if and (include "narrowcast.replicated" .) (not .Values.store.url) }}
{{- fail "replicas must share a store: set store.url to s3://BUCKET/PREFIX" }}
{{- end }}
{{- if and .Values.store.url (not (hasPrefix "s3://" .Values.store.url)) }}
{{- fail "store.url must be s3://BUCKET/PREFIX, or empty for a volume" }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "narrowcast.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if .Values.store.url }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else }}
    type: Recreate  # the volume attaches to one node at a time
    {{- end }}
  selector:
    matchLabels:
      {{- include "narrowcast.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "narrowcast.labels" . | nindent 8 }}
      {{- if or .Values.tokens.admin .Values.tokens.infer }}
      annotations:
        # Replaces the pods in case a token changed. A checksum would let whoever reads pods test guesses.
        narrowcast/revision: {{ quote .Release.Revision }}
      {{- end }}
    spec:
      # Kubernetes would otherwise set NARROWCAST_* variables, which the server reads as options.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      serviceAccountName: {{ .Values.serviceAccountName | default "default" | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "narrowcast.selector" . | nindent 14 }}
      containers:
        - name: narrowcast
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion .Values.image.suffix) }}"
          args:
            - serve
            - --host=0.0.0.0
            - {{ print "--store=" (.Values.store.url | default "/var/lib/narrowcast") | quote }}
            - --device={{ .Values.device }}
            - --drain-timeout={{ .Values.drainSeconds }}
            - --log-format=json
            {{- if .Values.tls.secret }}
            - --tls-cert=/etc/narrowcast/tls.crt
            - --tls-key=/etc/narrowcast/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/narrowcast/ca.crt
            {{- end }}
            {{- range .Values.args }}
            - {{ include "narrowcast.text" . | quote }}
            {{- end }}
          env:
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ include "narrowcast.text" $value | quote }}}
            {{- end }}
          envFrom:
            {{- range compact (list (include "narrowcast.tokenSecret" .) .Values.store.credentialsSecret) }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The metrics port asks for no certificate, which the kubelet could not give.
          startupProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            timeoutSeconds: 5
          lifecycle:
            # Keeps serving until every proxy has heard that the pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if not .Values.store.url }}
            - {name: store, mountPath: /var/lib/narrowcast}
            {{- end }}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/narrowcast, readOnly: true}
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: {{ .Values.scratchSize }}}
        {{- if not .Values.store.url }}
        - name: store
          persistentVolumeClaim: {claimName: {{ include "narrowcast.name" . }}}
        {{- end }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
