# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml

tests:
  - name: one node of two is a ticket, and both are a page
    interval: 1m
    input_series:
      - {series: 'up{job="slotpool", instance="a"}', values: 1 0x20}
      - {series: 'up{job="slotpool", instance="b"}', values: 1x10 0x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: SlotpoolUnreachable}
      - eval_time: 10m
        alertname: SlotpoolNodeDown
        exp_alerts:
          - exp_labels: {severity: ticket, job: slotpool, instance: a}
            exp_annotations: {summary: "a does not answer Prometheus, or refuses its key."}
      - eval_time: 14m
        alertname: SlotpoolUnreachable
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: No gateway answers Prometheus.}

  - name: a model pages only when its last worker is gone
    interval: 1m
    input_series:
      - {series: 'slotpool_worker_up{instance="a", model="m", worker="0"}', values: 0x20}
      - {series: 'slotpool_worker_up{instance="b", model="m", worker="0"}', values: 1x10 0x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: SlotpoolModelDown}
      - eval_time: 17m
        alertname: SlotpoolModelDown
        exp_alerts:
          - exp_labels: {severity: page, model: m}
            exp_annotations: {summary: m has no worker on any node.}

  - name: a gateway that no worker has joined pages
    interval: 1m
    input_series:
      - {series: 'up{job="slotpool", instance="a"}', values: 1x20}
      - {series: 'up{job="slotpool", instance="b"}', values: 1x20}
      - {series: 'slotpool_worker_up{instance="b", model="m", worker="0"}', values: 1x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: SlotpoolNoWorkerJoined
        exp_alerts:
          - exp_labels: {severity: page, job: slotpool, instance: a}
            exp_annotations: {summary: No worker has joined a.}

  - name: the server's errors page, and those of clients do not
    interval: 1m
    input_series:
      - {series: 'slotpool_requests_total{model="m", outcome="ok"}', values: 0+90x20}
      - {series: 'slotpool_requests_total{model="m", outcome="error"}', values: 0+10x20}
      - {series: 'slotpool_requests_total{model="n", outcome="invalid"}', values: 0+50x20}
      - {series: 'slotpool_requests_total{model="n", outcome="cancelled"}', values: 0+50x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: SlotpoolRequestsFailing
        exp_alerts:
          - exp_labels: {severity: page, model: m}
            exp_annotations: {summary: 10% of requests to m fail.}

  - name: steady refusals page, and one burst does not
    interval: 1m
    input_series:
      - {series: 'slotpool_requests_total{model="m"}', values: 0+100x20}
      - {series: 'slotpool_refusals_total{model="m"}', values: 0+20x20}
      - {series: 'slotpool_requests_total{model="n"}', values: 0+100x20}
      - {series: 'slotpool_refusals_total{model="n"}', values: 0x12 90x8}
    alert_rule_test:
      - eval_time: 15m
        alertname: SlotpoolOverloaded
        exp_alerts:
          - exp_labels: {severity: page, model: m}
            exp_annotations: {summary: The queue turns away 20% of requests to m.}

  - name: a local worker is always missed, and a remote one when requests wait
    interval: 1m
    input_series:
      - {series: 'slotpool_worker_up{instance="a", model="m", worker="0"}', values: 0x40}
      - {series: 'slotpool_worker_remote{instance="a", model="m", worker="0"}', values: 0x40}
      - {series: 'slotpool_worker_up{instance="a", model="m", worker="1"}', values: 0x40}
      - {series: 'slotpool_worker_remote{instance="a", model="m", worker="1"}', values: 1x40}
      - {series: 'slotpool_queue_depth{instance="a", model="m"}', values: 0x20 3x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotpoolWorkerDown
        exp_alerts:
          - &local
            exp_labels: {severity: ticket, instance: a, model: m, worker: "0"}
            exp_annotations: {summary: Worker 0 of a is down; /workers says why.}
      - eval_time: 40m
        alertname: SlotpoolWorkerDown
        exp_alerts:
          - *local
          - exp_labels: {severity: ticket, instance: a, model: m, worker: "1"}
            exp_annotations: {summary: Worker 1 of a is down; /workers says why.}

  - name: three restarts are a ticket, and two are not
    interval: 1m
    input_series:
      - {series: 'slotpool_worker_restarts_total{instance="a", worker="0"}', values: 0x10 1 2 3x20}
      - {series: 'slotpool_worker_restarts_total{instance="a", worker="1"}', values: 0x10 1 2 2x20}
    alert_rule_test:
      - eval_time: 30m
        alertname: SlotpoolWorkerRestarting
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, worker: "0"}
            exp_annotations: {summary: Worker 0 of a keeps restarting; /workers says why.}

  - name: a slow tail of first tokens is a ticket
    interval: 1m
    input_series:
      - {series: 'slotpool_time_to_first_token_seconds_bucket{model="m", le="10.0"}', values: 0+90x20}
      - {series: 'slotpool_time_to_first_token_seconds_bucket{model="m", le="25.0"}', values: 0+100x20}
      - {series: 'slotpool_time_to_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+100x20}
      - {series: 'slotpool_time_to_first_token_seconds_bucket{model="n", le="10.0"}', values: 0+99x20}
      - {series: 'slotpool_time_to_first_token_seconds_bucket{model="n", le="25.0"}', values: 0+100x20}
      - {series: 'slotpool_time_to_first_token_seconds_bucket{model="n", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotpoolSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: ticket, model: m}
            exp_annotations: {summary: One request to m in twenty waits over 10 s for its first token.}

  - name: frequent preemption is a ticket
    interval: 1m
    input_series:
      - {series: 'slotpool_preemptions_total{instance="a", model="m"}', values: 0+30x20}
      - {series: 'slotpool_preemptions_total{instance="b", model="m"}', values: 0+1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotpoolKvCacheFull
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, model: m}
            exp_annotations: {summary: m on a keeps preempting tasks; raise -c or lower -np.}

  - name: a gateway near the limit of its core is a ticket
    interval: 1m
    input_series:
      - {series: 'process_cpu_seconds_total{job="slotpool", instance="a"}', values: 0+50x20}
      - {series: 'process_cpu_seconds_total{job="slotpool", instance="b"}', values: 0+20x20}
      - {series: 'process_cpu_seconds_total{job="other", instance="c"}', values: 0+60x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotpoolGatewayBusy
        exp_alerts:
          - exp_labels: {severity: ticket, job: slotpool, instance: a}
            exp_annotations: {summary: The gateway a nears the limit of its one core; add a node.}

  - name: a refused edit is a ticket, unless it is soon mended
    interval: 1m
    input_series:
      - {series: 'slotpool_reload_failed{instance="a"}', values: 0 1x10}
      - {series: 'slotpool_reload_failed{instance="b"}', values: 0x5 1 1 0x3}
    alert_rule_test:
      - eval_time: 7m
        alertname: SlotpoolReloadFailed
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations: {summary: "a refused an edit, and keeps its old settings and keys; its log names the line."}

  - name: a model that fails on one node is a ticket, and on all a page
    interval: 1m
    input_series:
      - {series: 'slotpool_model_failed{instance="a", model="m"}', values: 1x20}
      - {series: 'slotpool_model_failed{instance="b", model="m"}', values: 0x20}
      - {series: 'slotpool_model_failed{instance="a", model="n"}', values: 1x20}
      - {series: 'slotpool_model_failed{instance="b", model="n"}', values: 1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: SlotpoolModelFailed
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, model: m}
            exp_annotations: {summary: m does not load on a; /models says why.}
      - eval_time: 15m
        alertname: SlotpoolModelDown
        exp_alerts:
          - exp_labels: {severity: page, model: n}
            exp_annotations: {summary: n has no worker on any node.}

  - name: a router with nothing loaded is well
    interval: 1m
    input_series:
      - {series: 'up{job="slotpool", instance="a"}', values: 1x20}
      - {series: 'slotpool_model_loads_total{instance="a", model="m"}', values: 0x20}
      - {series: 'slotpool_model_failed{instance="a", model="m"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: SlotpoolModelDown}
      - {eval_time: 20m, alertname: SlotpoolNoWorkerJoined}

  - name: many slow loads are a ticket, and neither quick ones nor a few long ones are
    interval: 1m
    input_series:
      - {series: 'slotpool_model_loads_total{instance="a", model="m"}', values: 0+1x40}
      - {series: 'slotpool_model_load_seconds_total{instance="a", model="m"}', values: 0+18x40}
      - {series: 'slotpool_model_loads_total{instance="b", model="m"}', values: 0+1x40}
      - {series: 'slotpool_model_load_seconds_total{instance="b", model="m"}', values: 0+2x40}
      - {series: 'slotpool_model_loads_total{instance="c", model="m"}', values: 0x14 1x9 2x9 3x5}
      - {series: 'slotpool_model_load_seconds_total{instance="c", model="m"}', values: 0x14 600x9 1200x9 1800x5}
    alert_rule_test:
      - eval_time: 40m
        alertname: SlotpoolModelsSwapping
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations: {summary: a spends 30% of its time loading models.}

  - name: a full disk is one ticket, however many models share it
    interval: 1m
    input_series:
      - {series: 'slotpool_cache_tier_unwritable_workers{instance="a", model="m", tier="disk"}', values: 2x10}
      - {series: 'slotpool_cache_tier_unwritable_workers{instance="a", model="n", tier="disk"}', values: 1x10}
      - {series: 'slotpool_cache_tier_unwritable_workers{instance="a", model="m", tier="host"}', values: 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: SlotpoolCacheUnwritable
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, tier: disk}
            exp_annotations: {summary: a no longer writes to its disk tier; its log says why.}

  - name: evicted prompts are a ticket, and new ones are not
    interval: 1m
    input_series:
      - {series: 'slotpool_queue_seconds_count{model="m"}', values: 0+100x40}
      - {series: 'slotpool_cache_misses_total{model="m", cause="evicted"}', values: 0+40x40}
      - {series: 'slotpool_queue_seconds_count{model="n"}', values: 0+100x40}
      - {series: 'slotpool_cache_misses_total{model="n", cause="evicted"}', values: 0+5x40}
      - {series: 'slotpool_cache_misses_total{model="n", cause="new"}', values: 0+95x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: SlotpoolCacheTooSmall
        exp_alerts:
          - exp_labels: {severity: ticket, model: m}
            exp_annotations: {summary: 40% of prompts to m compute again what was evicted.}

  - name: a key that stays over its limit is a ticket, though its refusals have no model
    interval: 1m
    input_series:
      - {series: 'slotpool_key_requests_total{key="ci", model="m"}', values: 0+50x40}
      - {series: 'slotpool_key_requests_total{key="ci"}', values: 0+50x40}
      - {series: 'slotpool_key_refusals_total{key="ci"}', values: 0+50x40}
      - {series: 'slotpool_key_requests_total{key="chat"}', values: 0+100x40}
      - {series: 'slotpool_key_refusals_total{key="chat"}', values: 0+5x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: SlotpoolKeyRefused
        exp_alerts:
          - exp_labels: {severity: ticket, key: ci}
            exp_annotations: {summary: 50% of the requests of the key ci are refused.}

  - name: mostly refused files are a ticket, and a few are not
    interval: 1m
    input_series:
      - {series: 'slotpool_media_files_total{model="m"}', values: 0+10x20}
      - {series: 'slotpool_media_rejections_total{model="m", cause="source"}', values: 0+30x20}
      - {series: 'slotpool_media_rejections_total{model="m", cause="content"}', values: 0+1x20}
      - {series: 'slotpool_media_files_total{model="n"}', values: 0x20}
      - {series: 'slotpool_media_rejections_total{model="n", cause="source"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotpoolMediaRejected
        exp_alerts:
          - exp_labels: {severity: ticket, model: m, cause: source}
            exp_annotations: {summary: Most images and sounds for m are refused for their source.}

  - name: a projector that is always at work is a ticket
    interval: 1m
    input_series:
      - {series: 'slotpool_worker_encode_seconds_total{instance="a", worker="0"}', values: 0+55x20}
      - {series: 'slotpool_worker_encode_seconds_total{instance="a", worker="1"}', values: 0+20x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotpoolProjectorBusy
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, worker: "0"}
            exp_annotations: {summary: Worker 0 of a hardly keeps up with its images and sounds.}

  - name: a draft model that misses is a ticket, and neither a lookup nor an idle head is
    interval: 1m
    input_series:
      - {series: 'slotpool_draft_source_tokens_total{model="m", source="model"}', values: 0+1000x40}
      - {series: 'slotpool_draft_source_accepted_tokens_total{model="m", source="model"}', values: 0+100x40}
      - {series: 'slotpool_draft_source_tokens_total{model="m", source="context"}', values: 0+1000x40}
      - {series: 'slotpool_draft_source_accepted_tokens_total{model="m", source="context"}', values: 0+100x40}
      - {series: 'slotpool_draft_source_tokens_total{model="m", source="mtp"}', values: 0+5x40}
      - {series: 'slotpool_draft_source_accepted_tokens_total{model="m", source="mtp"}', values: 0x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: SlotpoolDraftsWasted
        exp_alerts:
          - exp_labels: {severity: ticket, model: m, source: model}
            exp_annotations: {summary: m keeps 10% of the drafts of its source model.}
