{{/* Short enough for the suffixes that this chart and a StatefulSet add. */}}
{{- define "slotpool.name" -}}
{{- contains "slotpool" .Release.Name | ternary .Release.Name (print .Release.Name "-slotpool") | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{/* Takes the root and a component: node, gateway or worker. */}}
{{- define "slotpool.labels" -}}
app.kubernetes.io/name: slotpool
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The component that holds the model, and the one that answers HTTP. */}}
{{- define "slotpool.holder" -}}
{{- get (dict "nodes" "node" "pool" "worker") .Values.shape | required (printf "shape is %q; write nodes or pool" .Values.shape) -}}
{{- end }}

{{- define "slotpool.front" -}}
{{- eq .Values.shape "pool" | ternary "gateway" "node" -}}
{{- end }}

{{/* A gateway refuses workers that differ from those it has. So the link's Service is named after
their settings, and after a change of those, old workers cannot reach the new gateway first. */}}
{{- define "slotpool.link" -}}
{{- include "slotpool.name" . }}-link-{{ pick .Values "model" "contextSize" "slots" "modelArgs" | toJson | sha256sum | trunc 8 -}}
{{- end }}

{{- define "slotpool.linkPort" }}5555{{ end }}

{{- define "slotpool.linkKeys" -}}
{{- required "the pool shape needs secrets.linkKeys; slotpool-worker --make-keys DIR makes its files" .Values.secrets.linkKeys | quote -}}
{{- end }}

{{- define "slotpool.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .Values.drain.delay .Values.drain.timeout 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "slotpool.container" -}}
image: {{ quote .Values.image }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "slotpool.gatewayArgs" -}}
- --host=0.0.0.0
- --port=8080
- --drain-timeout={{ int .Values.drain.timeout }}
{{- range .Values.gatewayArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "slotpool.apiKey" -}}
{{- with .Values.secrets.apiKey -}}
- name: LLAMA_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: api-key}
{{- end }}
{{- end }}

{{/* /livez answers while a model loads, so no probe has to guess how long that takes. */}}
{{- define "slotpool.http" -}}
startupProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /livez, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
lifecycle:
  preStop:
    exec:
      command: [sleep, {{ quote .Values.drain.delay }}]
{{- end }}
