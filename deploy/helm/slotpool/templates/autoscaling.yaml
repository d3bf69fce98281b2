{{- if .Values.autoscaling.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "autoscaling.enabled needs serviceMonitor.enabled, which collects the queue depth" }}
{{- end }}
{{- $name := include "slotpool.name" . }}
{{- $series := printf "{namespace=%q, service=%q}" .Release.Namespace $name -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
spec:
  scaleTargetRef:
    kind: StatefulSet
    name: {{ $name }}-{{ include "slotpool.holder" . }}
  minReplicaCount: {{ int .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ int .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int .Values.autoscaling.scaleDownSeconds }}
  # The larger demand wins. The queue adds pods; busy slots keep them once it is empty.
  triggers:
    - type: prometheus
      name: queue
      metadata:
        serverAddress: {{ quote .Values.autoscaling.prometheus }}
        query: sum(slotpool_queue_depth{{ $series }})
        threshold: {{ quote .Values.autoscaling.queueDepth }}
    - type: prometheus
      name: slots
      metadata:
        serverAddress: {{ quote .Values.autoscaling.prometheus }}
        query: sum(rate(slotpool_slot_busy_seconds_total{{ $series }}[2m]))
        threshold: {{ mulf .Values.slots (max .Values.gpus 1) 0.8 | quote }}
{{- end }}
