{{- $labels := include "slotpool.labels" (list . (include "slotpool.front" .)) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "slotpool.name" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
