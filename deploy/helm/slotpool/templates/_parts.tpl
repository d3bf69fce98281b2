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
# The pod's first process then collects the children that a dead worker leaves.
shareProcessNamespace: true
# After a drain, writing the disk tier takes up to 30 s.
terminationGracePeriodSeconds: {{ add .Values.drain.delay .Values.drain.timeout 45 }}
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

{{/* Not empty if the nodes serve all of modelsClaim. */}}
{{- define "slotpool.onDemand" -}}
{{- if and .Values.modelsClaim (not (hasPrefix "/models/" .Values.model)) }}true{{ end -}}
{{- end }}

{{/* In MiB. A tenth of the claim is left for the file system and the index. */}}
{{- define "slotpool.cacheDisk" -}}
{{- $size := toString .Values.cache.diskTier -}}
{{- if not (regexMatch `^[0-9]+(\.[0-9]+)?[MGT]i?$` $size) -}}
{{- fail (printf "cache.diskTier is %q; write a size such as 200Gi or 1.5Ti" $size) -}}
{{- end -}}
{{- divf (mulf (include "slotpool.bytes" $size) 0.9) 1048576 | int -}}
{{- end }}

{{/* In MiB: half of the memory request, if no limit bounds the host tier. Unbounded, it would take
half of the machine's free memory, and a pod above its request is the first to be evicted. */}}
{{- define "slotpool.cacheRam" -}}
{{- $resources := .Values.resources | default dict -}}
{{- $request := get ($resources.requests | default dict) "memory" -}}
{{- if and $request (not (get ($resources.limits | default dict) "memory")) -}}
{{- divf (include "slotpool.bytes" $request) 2 1048576 | int -}}
{{- end -}}
{{- end }}

{{/* Takes one of Kubernetes' quantities. */}}
{{- define "slotpool.bytes" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[mkKMGT]i?$" (toString .) -}}
{{- mulf (trimSuffix $unit (toString .)) (get $units $unit) | int64 -}}
{{- end }}

{{/* Takes a list. YAML's large numbers would otherwise come out as 1e+06. */}}
{{- define "slotpool.args" -}}
{{- range . }}
- {{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
{{- end }}

{{/* Kubernetes reads $$ in a command as $. */}}
{{- define "slotpool.gatewayCommand" -}}
{{- if or .Values.secrets.config (and .Values.modelsClaim (eq .Values.shape "nodes")) -}}
command:
  - sh
  - -c
  - |
    {{- .Files.Get "files/reload.sh" | trim | replace "$" "$$" | nindent 4 }}
  - reload
  - slotpool
{{- else -}}
command: [slotpool]
{{- end }}
{{- end }}

{{- define "slotpool.gatewayArgs" -}}
- --host=0.0.0.0
- --port=8080
- --drain-timeout={{ int .Values.drain.timeout }}
{{- if .Values.allowUnauthenticated }}
- --allow-unauthenticated
{{- end }}
{{- if .Values.secrets.config }}
- --config=/config/slotpool.toml
{{- end }}
{{- if .Values.publicLoad }}
- --public-load
{{- end }}
{{- if .Values.publicAdapters }}
- --public-adapters
{{- end }}
{{- include "slotpool.args" .Values.gatewayArgs }}
{{- end }}

{{/* Not empty if the values give the gateways no key, and do not ask for an open server. */}}
{{- define "slotpool.makesKey" -}}
{{- $inArgs := regexMatch "--api[-_]key|--allow[-_]unauthenticated" (toJson (concat .Values.gatewayArgs .Values.modelArgs)) -}}
{{- if not (or .Values.secrets.apiKey .Values.secrets.config .Values.allowUnauthenticated $inArgs) }}true{{ end -}}
{{- end }}

{{/* The name of the Secret that holds api-key, if there is one. */}}
{{- define "slotpool.apiKey" -}}
{{- if include "slotpool.makesKey" . }}{{ include "slotpool.name" . }}-api-key{{ else }}{{ .Values.secrets.apiKey }}{{ end -}}
{{- end }}

{{- define "slotpool.gatewayEnv" -}}
{{- include "slotpool.storeEnv" . }}
{{- with include "slotpool.apiKey" . }}
- name: LLAMA_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: api-key}
{{- end }}
{{- with .Values.secrets.adminKey }}
- name: SLOTPOOL_ADMIN_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: admin-key}
{{- end }}
{{- end }}

{{/* These come last, so that they override the chart's. */}}
{{- define "slotpool.ownEnv" -}}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The whole folder is mounted, as a subPath would never be updated. */}}
{{- define "slotpool.configMount" -}}
{{- if .Values.secrets.config -}}
- {name: config, mountPath: /config, readOnly: true}
{{- end }}
{{- end }}

{{- define "slotpool.configVolume" -}}
{{- with .Values.secrets.config -}}
- name: config
  secret:
    secretName: {{ quote . }}
    items: [{key: slotpool.toml, path: slotpool.toml}]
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
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
lifecycle:
  preStop:
    exec:
      command: [sleep, {{ quote .Values.drain.delay }}]
{{- end }}
