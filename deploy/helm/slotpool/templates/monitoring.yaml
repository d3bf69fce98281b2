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
      {{- with .Values.secrets.apiKey }}
      authorization:
        credentials: {name: {{ quote . }}, key: api-key}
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
