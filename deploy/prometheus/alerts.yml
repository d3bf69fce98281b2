groups:
  # Clients are failing now.
  - name: slotpool-pages
    rules:
      - alert: SlotpoolUnreachable
        expr: absent(up{job="slotpool"} == 1)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No gateway answers Prometheus.

      - alert: SlotpoolModelDown
        expr: |
          sum by (model) (slotpool_worker_up) == 0
          or min by (model) (slotpool_model_failed) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model }} has no worker on any node."

      # A gateway with no model of its own lists none until a worker joins.
      - alert: SlotpoolNoWorkerJoined
        expr: up{job="slotpool"} == 1 unless on (instance) (slotpool_worker_up or slotpool_model_loads_total)
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "No worker has joined {{ $labels.instance }}."

      - alert: SlotpoolRequestsFailing
        expr: |
          sum by (model) (rate(slotpool_requests_total{outcome="error"}[5m]))
            / sum by (model) (rate(slotpool_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail."

      - alert: SlotpoolOverloaded
        expr: |
          sum by (model) (rate(slotpool_refusals_total[5m]))
            / sum by (model) (rate(slotpool_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "The queue turns away {{ $value | humanizePercentage }} of requests to {{ $labels.model }}."

  # Clients are served, with less to spare.
  - name: slotpool-tickets
    rules:
      - alert: SlotpoolNodeDown
        expr: up{job="slotpool"} == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus, or refuses its key."

      # A remote worker that was scaled away stays listed, so it counts only while it is missed.
      - alert: SlotpoolWorkerDown
        expr: |
          slotpool_worker_up == 0
            and (slotpool_worker_remote == 0
              or slotpool_worker_remote and on (instance, model) slotpool_queue_depth > 0)
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} is down; /workers says why."

      - alert: SlotpoolWorkerRestarting
        expr: increase(slotpool_worker_restarts_total[30m]) > 2.5
        labels: {severity: ticket}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} keeps restarting; /workers says why."

      - alert: SlotpoolSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (model, le) (rate(slotpool_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "One request to {{ $labels.model }} in twenty waits over 10 s for its first token."

      - alert: SlotpoolKvCacheFull
        expr: rate(slotpool_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} keeps preempting tasks; raise -c or lower -np."

      - alert: SlotpoolGatewayBusy
        expr: rate(process_cpu_seconds_total{job="slotpool"}[5m]) > 0.7
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The gateway {{ $labels.instance }} nears the limit of its one core; add a node."

      - alert: SlotpoolReloadFailed
        expr: slotpool_reload_failed == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} refused an edit, and keeps its old settings and keys; its log names the line."

      # On every node, it is SlotpoolModelDown.
      - alert: SlotpoolModelFailed
        expr: slotpool_model_failed == 1 and on (model) slotpool_model_failed == 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model }} does not load on {{ $labels.instance }}; /models says why."

      # One long first download is not swapping.
      - alert: SlotpoolModelsSwapping
        expr: |
          sum by (instance) (rate(slotpool_model_load_seconds_total[15m])) > 0.2
            and sum by (instance) (increase(slotpool_model_loads_total[15m])) > 5
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} spends {{ $value | humanizePercentage }} of its time loading models."

      - alert: SlotpoolCacheUnwritable
        expr: max by (instance, tier) (slotpool_cache_tier_unwritable_workers) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} no longer writes to its {{ $labels.tier }} tier; its log says why."

      # The queue's histogram counts each task that starts.
      - alert: SlotpoolCacheTooSmall
        expr: |
          sum by (model) (rate(slotpool_cache_misses_total{cause="evicted"}[10m]))
            / sum by (model) (rate(slotpool_queue_seconds_count[10m])) > 0.2
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompts to {{ $labels.model }} compute again what was evicted."

      - alert: SlotpoolKeyRefused
        expr: |
          sum by (key) (rate(slotpool_key_refusals_total[5m]))
            / sum by (key) (rate(slotpool_key_requests_total[5m])) > 0.25
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests of the key {{ $labels.key }} are refused."

      - alert: SlotpoolMediaRejected
        expr: |
          sum by (model, cause) (rate(slotpool_media_rejections_total[5m]))
            > on (model) group_left sum by (model) (rate(slotpool_media_files_total[5m]))
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Most images and sounds for {{ $labels.model }} are refused for their {{ $labels.cause }}."

      - alert: SlotpoolProjectorBusy
        expr: rate(slotpool_worker_encode_seconds_total[5m]) > 0.8
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} hardly keeps up with its images and sounds."

      # Lookups take no GPU memory, so they may miss.
      - alert: SlotpoolDraftsWasted
        expr: |
          sum by (model, source) (rate(slotpool_draft_source_accepted_tokens_total{source=~"model|mtp"}[10m]))
            / (sum by (model, source) (rate(slotpool_draft_source_tokens_total[10m])) > 1) < 0.25
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model }} keeps {{ $value | humanizePercentage }} of the drafts of its source {{ $labels.source }}."
