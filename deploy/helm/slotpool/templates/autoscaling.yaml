{{- if .Values.autoscaling.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "autoscaling.enabled needs serviceMonitor.enabled, which collects the queue depth" }}
{{- end }}
{{- $name := include "slotpool.name" . }}
{{- $series := printf "{namespace=%q, service=%q}" .Release.Namespace $name }}
{{- $waiting := printf "sum(vllm:num_requests_waiting%s)" $series -}}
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
  # A query with no result is an error, so a broken scrape does not shrink the release.
  triggers:
    - type: prometheus
      name: queue
      metadata:
        serverAddress: {{ quote .Values.autoscaling.prometheus }}
        query: {{ $waiting }}
        threshold: {{ quote .Values.autoscaling.queueDepth }}
        ignoreNullValues: "false"
    - type: prometheus
      name: slots
      metricType: Value # a share of all slots, which is not to be divided by the pods
      metadata:
        serverAddress: {{ quote .Values.autoscaling.prometheus }}
        # With no model loaded there are no slots, and the share is 0.
        query: >-
          sum(rate(slotpool_slot_busy_seconds_total{{ $series }}[2m]))
          / count(slotpool_slot_state{{ $series }} >= 0)
          or 0 * {{ $waiting }}
        threshold: "0.8"
        ignoreNullValues: "false"
{{- end }}
