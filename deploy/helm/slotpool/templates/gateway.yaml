{{- if eq .Values.shape "pool" }}
{{- $name := include "slotpool.name" . }}
{{- $labels := include "slotpool.labels" (list . "gateway") }}
{{- $hasClaim := eq (include "slotpool.store" .) "claim" }}
{{- $link := include "slotpool.linkPort" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  # A new gateway cannot become ready while the old one holds the workers.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        slotpool/link: {{ include "slotpool.link" . }} # a new link restarts the gateway
    spec:
      {{- include "slotpool.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
      tolerations: {{ toJson .Values.gateway.tolerations }}
      containers:
        - name: gateway
          {{- include "slotpool.container" . | nindent 10 }}
          {{- include "slotpool.gatewayCommand" . | nindent 10 }}
          args:
            - --listen-workers=tcp://0.0.0.0:{{ $link }}
            - --key=/keys/gateway.key_secret
            - --allowed-keys=/keys/allowed
            - --log-format=json
            {{- include "slotpool.gatewayArgs" . | nindent 12 }}
          env:
            # NVIDIA's images otherwise ask for every GPU of the host.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- include "slotpool.gatewayEnv" . | nindent 12 }}
            {{- include "slotpool.ownEnv" . | nindent 12 }}
          resources: {{ toJson .Values.gateway.resources }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: link, containerPort: {{ $link }}}
          {{- include "slotpool.http" . | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /state}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- include "slotpool.configMount" . | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: state
          {{- if $hasClaim }}
          persistentVolumeClaim: {claimName: {{ $name }}-store}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- include "slotpool.configVolume" . | nindent 8 }}
        - name: keys
          secret:
            secretName: {{ include "slotpool.linkKeys" . }}
            items:
              - {key: gateway.key_secret, path: gateway.key_secret}
              - {key: worker.key, path: allowed/worker.key}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "slotpool.link" . }}
spec:
  # The gateway is not ready until a worker has reached it here.
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: link, port: {{ $link }}, targetPort: link}
{{- if $hasClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-store
  labels: {{- $labels | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # as a StatefulSet's claims are kept
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.gateway.storeSize | default "8Gi" }}}
{{- end }}
{{- end }}
