{{- if include "slotpool.makesKey" . }}
{{- $name := include "slotpool.apiKey" . }}
{{- $made := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if and .Release.IsUpgrade (not $made) }}
{{- fail "this release has had no key of the chart's making, and a new one would lock its clients out; set secrets.apiKey, or allowUnauthenticated=true for an open server" }}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  api-key: {{ dig "data" "api-key" (randAlphaNum 48 | b64enc) $made | quote }}
{{- end }}
