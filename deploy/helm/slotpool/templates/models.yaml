{{- $name := include "slotpool.name" . }}
{{- $component := include "slotpool.holder" . }}
{{- $labels := include "slotpool.labels" (list . $component) }}
{{- $remote := eq $component "worker" }}
{{- $onDemand := include "slotpool.onDemand" . }}
{{- if and $remote (or $onDemand (not .Values.model)) }}
{{- fail "the pool shape serves one model; set model to it, as /models/FILE if it is in modelsClaim, or use shape=nodes" }}
{{- else if not (or .Values.model $onDemand .Values.secrets.config .Values.modelArgs .Values.gatewayArgs) }}
{{- fail "model is empty; set it, modelsClaim, or a secrets.config that names models" }}
{{- end }}
{{- $hasStateVolume := and (not $remote) (eq (include "slotpool.stateFolder" .) "/state") }}
{{- $gpus := dict }}
{{- if int .Values.gpus }}
{{- $gpus = dict "limits" (dict .Values.gpuResource (int .Values.gpus)) }}
{{- else if not (hasKey (.Values.resources.limits | default dict) .Values.gpuResource) }}
{{- if regexMatch ":[^/]*cuda[^/]*$" .Values.image }}
{{- fail (printf "gpus is 0, but %s needs the driver's libcuda.so.1, which only a pod with a GPU gets; set image to a build of Dockerfile.cpu" .Values.image) }}
{{- end }}
{{- end -}}
# A StatefulSet gives each pod a cache that outlives it, and needs no spare GPU to roll.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}-{{ $component }}
  podManagementPolicy: Parallel
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "slotpool.pod" . | nindent 6 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: {{ $component }}
          {{- include "slotpool.container" . | nindent 10 }}
          {{- if $remote }}
          command: [slotpool-worker]
          {{- else }}
          {{- include "slotpool.gatewayCommand" . | nindent 10 }}
          {{- end }}
          args:
            {{- if and .Values.model (not $onDemand) }}
            - {{ hasPrefix "/" .Values.model | ternary "--model" "--hf-repo" }}
            - {{ quote .Values.model }}
            {{- end }}
            - --ctx-size={{ int .Values.contextSize }}
            - --parallel={{ int .Values.slots }}
            - --log-format=json
            {{- if .Values.cache.diskTier }}
            - --cache-dir=/conversations
            - --cache-disk={{ include "slotpool.cacheDisk" . }}M
            {{- end }}
            {{- include "slotpool.args" .Values.modelArgs | nindent 12 }}
            {{- if $remote }}
            - --connect=tcp://{{ include "slotpool.link" . }}:{{ include "slotpool.linkPort" . }}
            - --key=/keys/worker.key_secret
            - --gateway-key=/keys/gateway.key
            {{- else }}
            {{- include "slotpool.gatewayArgs" . | nindent 12 }}
            {{- end }}
          env:
            {{- if $onDemand }}
            - {name: LLAMA_ARG_MODELS_DIR, value: /models}
            {{- end }}
            {{- with include "slotpool.cacheRam" . }}
            - {name: LLAMA_ARG_CACHE_RAM, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.secrets.hubToken }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- if not $remote }}
            {{- include "slotpool.gatewayEnv" . | nindent 12 }}
            {{- end }}
            {{- include "slotpool.ownEnv" . | nindent 12 }}
          resources: {{ merge $gpus .Values.resources | toJson }}
          {{- if $remote }}
          # A process dials the gateway once it has loaded: ready is the tokenizer and one worker.
          readinessProbe:
            exec:
              command:
                - sh
                - -c
                - test $(cat /proc/net/tcp* | grep -c ':{{ include "slotpool.linkPort" . | int | printf "%04X" }} 01 ') -ge 2
            periodSeconds: 5
          {{- else }}
          ports:
            - {name: http, containerPort: 8080}
          {{- include "slotpool.http" . | nindent 10 }}
          {{- end }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if $hasStateVolume }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- if .Values.cache.diskTier }}
            - {name: conversations, mountPath: /conversations}
            {{- end }}
            {{- if .Values.modelsClaim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $remote }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- else }}
            {{- include "slotpool.configMount" . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        # For the host tier's index, which can outgrow the usual 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- if $hasStateVolume }}
        - {name: state, emptyDir: {}}
        {{- end }}
        {{- with .Values.modelsClaim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- with .Values.cache.existingClaim }}
        - name: cache
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- if $remote }}
        - name: keys
          secret:
            secretName: {{ include "slotpool.linkKeys" . }}
            items:
              - {key: worker.key_secret, path: worker.key_secret}
              - {key: gateway.key, path: gateway.key}
        {{- else }}
        {{- include "slotpool.configVolume" . | nindent 8 }}
        {{- end }}
  {{- if or .Values.cache.diskTier (not .Values.cache.existingClaim) }}
  volumeClaimTemplates:
    {{- if not .Values.cache.existingClaim }}
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.cache.size }}}
    {{- end }}
    {{- if .Values.cache.diskTier }}
    - metadata: {name: conversations}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.cache.diskTierStorageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.cache.diskTier }}}
    {{- end }}
  {{- end }}
---
# A lasting name for each pod, which a load balancer with affinity can list.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
