{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "slotpool.name" . }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  # Makes the job "slotpool", which the alerts and the dashboard look for.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "slotpool.labels" (list . (include "slotpool.front" .)) | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.secrets.adminKey }}
      authorization:
        credentials: {name: {{ quote .Values.secrets.adminKey }}, key: admin-key}
      {{- else if include "slotpool.apiKey" . }}
      authorization:
        credentials: {name: {{ include "slotpool.apiKey" . | quote }}, key: api-key}
      {{- else if .Values.secrets.config }}
      {{- fail "serviceMonitor.enabled with secrets.config needs secrets.adminKey, for Prometheus to scrape with" }}
      {{- end }}
{{- end }}
{{- if .Values.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "slotpool.name" . }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec: {{- .Values.alerts | nindent 2 }}
{{- end }}
