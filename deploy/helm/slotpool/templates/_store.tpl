{{/* Where the gateways keep responses, batches and usage:
  shared   in the database of secrets.store
  flag     where --store says, in gatewayArgs, modelArgs or env
  off      nowhere, because a client of several nodes would find its things on only one
  claim    in SQLite, on a claim of the one gateway
  pod      in SQLite, until the pod is replaced. SQLite is not safe on a ReadWriteMany claim,
           and a cluster that needs cache.existingClaim may be unable to make another. */}}
{{- define "slotpool.store" -}}
{{- $most := .Values.autoscaling.enabled | ternary .Values.autoscaling.maxReplicas .Values.replicas -}}
{{- $given := toJson (list .Values.gatewayArgs .Values.modelArgs .Values.env) -}}
{{- if .Values.secrets.store -}}
shared
{{- else if regexMatch `"(--store[="]|SLOTPOOL_STORE")` $given -}}
flag
{{- else if and (eq .Values.shape "nodes") (gt (int $most) 1) -}}
off
{{- else if .Values.cache.existingClaim -}}
pod
{{- else -}}
claim
{{- end -}}
{{- end }}

{{/* A node keeps its SQLite file in the claim that it already has. */}}
{{- define "slotpool.stateFolder" -}}
{{- if and (eq .Values.shape "nodes") (not .Values.cache.existingClaim) }}/cache/state{{ else }}/state{{ end -}}
{{- end }}

{{- define "slotpool.storeEnv" -}}
- {name: XDG_STATE_HOME, value: {{ include "slotpool.stateFolder" . }}}
{{- $store := include "slotpool.store" . }}
{{- if eq $store "shared" }}
- name: SLOTPOOL_STORE
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.secrets.store }}, key: url}
{{- else if eq $store "off" }}
- {name: SLOTPOOL_STORE, value: "off"}
{{- end }}
{{- end }}
