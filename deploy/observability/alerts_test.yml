# promtool test rules alerts_test.yml
# Each namespace is one case. An alert must fire for the namespaces that are listed, and for no other.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: no worker is ready, or the scheduler is gone; not a pause, nor a quick restart
    interval: 1m
    input_series:
      - { series: 'shoal_build_info{namespace="dead"}', values: 1x30 }
      - { series: 'shoal_workers{namespace="dead", state="ready"}', values: 1 0x30 }
      - { series: 'shoal_workers{namespace="dead", state="failed"}', values: 0 1x30 }
      - { series: 'shoal_build_info{namespace="no-scheduler"}', values: 1x30 }
      - { series: 'shoal_workers{namespace="no-scheduler", state="ready"}', values: 1 stale }
      - { series: 'shoal_build_info{namespace="healthy"}', values: 1x30 }
      - { series: 'shoal_workers{namespace="healthy", state="ready"}', values: 1x30 }
      - { series: 'shoal_workers{namespace="healthy", state="failed"}', values: 1x30 }
      - { series: 'shoal_build_info{namespace="paused"}', values: 1x30 }
      - { series: 'shoal_workers{namespace="paused", state="ready"}', values: 0x30 }
      - { series: 'shoal_workers{namespace="paused", state="paused"}', values: 1x30 }
      - { series: 'shoal_build_info{namespace="restarted"}', values: 1x30 }
      - { series: 'shoal_workers{namespace="restarted", state="ready"}', values: 1 stale 0 1x30 }
    alert_rule_test:
      - { alertname: ShoalNoWorkers, eval_time: 2m, exp_alerts: [] }
      - alertname: ShoalNoWorkers
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, namespace: dead }
            exp_annotations:
              summary: No worker takes requests, or the scheduler is gone. See `shoal admin get-cluster`.
          - exp_labels: { severity: critical, namespace: no-scheduler }
            exp_annotations:
              summary: No worker takes requests, or the scheduler is gone. See `shoal admin get-cluster`.

  - name: every service is gone
    interval: 1m
    input_series:
      - { series: 'shoal_build_info{namespace="gone"}', values: 1 stale }
      - { series: 'shoal_workers{namespace="gone", state="ready"}', values: 1 stale }
    alert_rule_test:
      - { alertname: ShoalNoWorkers, eval_time: 2m, exp_alerts: [] }
      - alertname: ShoalNoWorkers
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No worker takes requests, or the scheduler is gone. See `shoal admin get-cluster`.

  - name: requests wait for one model of several; not for an unused one, a paused one, or the only one
    interval: 1m
    input_series:
      - { series: 'shoal_workers{namespace="several", model="chat", state="ready"}', values: 1x30 }
      - { series: 'shoal_requests_waiting{namespace="several", model="chat"}', values: 3x30 }
      - { series: 'shoal_workers{namespace="several", model="embed", state="ready"}', values: 1 0x30 }
      - { series: 'shoal_requests_waiting{namespace="several", model="embed"}', values: 3x30 }
      - { series: 'shoal_workers{namespace="several", model="unused", state="ready"}', values: 0x30 }
      - { series: 'shoal_requests_waiting{namespace="several", model="unused"}', values: 0x30 }
      - { series: 'shoal_workers{namespace="several", model="paused", state="paused"}', values: 1x30 }
      - { series: 'shoal_requests_waiting{namespace="several", model="paused"}', values: 3x30 }
      - { series: 'shoal_workers{namespace="one", model="chat", state="ready"}', values: 0x30 }
      - { series: 'shoal_requests_waiting{namespace="one", model="chat"}', values: 3x30 }
    alert_rule_test:
      - { alertname: ShoalModelWithoutWorkers, eval_time: 1m, exp_alerts: [] }
      - alertname: ShoalModelWithoutWorkers
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, namespace: several, model: embed }
            exp_annotations:
              summary: Requests wait for a model that has no worker. See `shoal admin get-cluster`.

  - name: a worker lacks an adapter; not for a moment
    interval: 1m
    input_series:
      - { series: 'shoal_adapter_problems{namespace="lacking", model="chat"}', values: 1x30 }
      - { series: 'shoal_adapter_problems{namespace="moment", model="chat"}', values: 1x5 0x25 }
    alert_rule_test:
      - { alertname: ShoalAdapterMissing, eval_time: 5m, exp_alerts: [] }
      - alertname: ShoalAdapterMissing
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, namespace: lacking, model: chat }
            exp_annotations:
              summary: A worker cannot get an adapter's files. `shoal admin get-cluster` says why.

  - name: an update stopped half-way; not one that is rolling, a worker that is starting, nor two models
    interval: 1m
    input_series:
      - series: shoal_worker_info{namespace="two", model="chat", worker="w1", state="ready", weights_fingerprint="a"}
        values: 1x30
      - series: shoal_worker_info{namespace="two", model="embed", worker="w2", state="ready", weights_fingerprint="b"}
        values: 1x30
      - series: shoal_worker_info{namespace="stopped", worker="w1", state="ready", weights_fingerprint="a"}
        values: 1x30
      - series: shoal_worker_info{namespace="stopped", worker="w2", state="ready", weights_fingerprint="b"}
        values: 1x30
      - { series: 'shoal_weights_updating{namespace="stopped"}', values: 1x10 0x20 }
      - series: shoal_worker_info{namespace="rolling", worker="w1", state="ready", weights_fingerprint="a"}
        values: 1x30
      - series: shoal_worker_info{namespace="rolling", worker="w2", state="ready", weights_fingerprint="b"}
        values: 1x30
      - { series: 'shoal_weights_updating{namespace="rolling"}', values: 1x30 }
      - series: shoal_worker_info{namespace="joining", worker="w1", state="ready", weights_fingerprint="a"}
        values: 1x30
      - series: shoal_worker_info{namespace="joining", worker="w2", state="ready", weights_fingerprint="a"}
        values: 1x30
      - series: shoal_worker_info{namespace="joining", worker="w3", state="starting", weights_fingerprint="b"}
        values: 1x30
      - { series: 'shoal_weights_updating{namespace="joining"}', values: 0x30 }
    alert_rule_test:
      - { alertname: ShoalMixedWeights, eval_time: 10m, exp_alerts: [] }
      - alertname: ShoalMixedWeights
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, namespace: stopped }
            exp_annotations:
              summary: Workers answer with different weights, and no update is under way. Update the weights again.

  - name: the queue grows; not one that is level, short, or shrinking after a burst
    interval: 1m
    input_series:
      - { series: 'shoal_requests_waiting{namespace="growing"}', values: 0+5x30 }
      - { series: 'shoal_requests_waiting{namespace="level"}', values: 50x30 }
      - { series: 'shoal_requests_waiting{namespace="short"}', values: 0+0.3x30 }
      - { series: 'shoal_requests_waiting{namespace="burst"}', values: 0 0 0 900-20x30 }
    alert_rule_test:
      - { alertname: ShoalQueueGrowing, eval_time: 12m, exp_alerts: [] }
      - alertname: ShoalQueueGrowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, namespace: growing }
            exp_annotations:
              summary: The queue keeps growing. Add workers, or resume the cluster if it is paused.

  - name: calls fail or find the queue full; not a few, a moment's, or the callers' own mistakes
    interval: 1m
    input_series:
      - { series: 'shoal_calls_total{namespace="failing", status="OK"}', values: 0+90x30 }
      - { series: 'shoal_calls_total{namespace="failing", status="INTERNAL"}', values: 0+10x30 }
      - { series: 'shoal_calls_total{namespace="full", status="RESOURCE_EXHAUSTED"}', values: 0+10x30 }
      - { series: 'shoal_calls_total{namespace="few", status="OK"}', values: 0+99x30 }
      - { series: 'shoal_calls_total{namespace="few", status="UNAVAILABLE"}', values: 0+1x30 }
      - { series: 'shoal_calls_total{namespace="moment", status="OK"}', values: 0+90x30 }
      - { series: 'shoal_calls_total{namespace="moment", status="UNAVAILABLE"}', values: 0x5 500x25 }
      - { series: 'shoal_calls_total{namespace="mistaken", status="INVALID_ARGUMENT"}', values: 0+50x30 }
      - { series: 'shoal_calls_total{namespace="mistaken", status="CANCELLED"}', values: 0+50x30 }
      - { series: 'shoal_calls_total{namespace="idle", status="INTERNAL"}', values: 7x30 }
    alert_rule_test:
      - { alertname: ShoalErrors, eval_time: 10m, exp_alerts: [] }
      - alertname: ShoalErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, namespace: failing }
            exp_annotations:
              summary: Over 5% of calls fail. The tokenizers' logs give each one's reason.
          - exp_labels: { severity: critical, namespace: full }
            exp_annotations:
              summary: Over 5% of calls fail. The tokenizers' logs give each one's reason.

  - name: first tokens are slow; not a few, nor those of another kind of server
    interval: 1m
    input_series:
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="slow", gen_ai_provider_name="shoal", le="10.0"}
        values: 0+90x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="slow", gen_ai_provider_name="shoal", le="15.0"}
        values: 0+100x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="slow", gen_ai_provider_name="shoal", le="+Inf"}
        values: 0+100x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="few", gen_ai_provider_name="shoal", le="10.0"}
        values: 0+98x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="few", gen_ai_provider_name="shoal", le="15.0"}
        values: 0+100x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="few", gen_ai_provider_name="shoal", le="+Inf"}
        values: 0+100x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="other", gen_ai_provider_name="other", le="15.0"}
        values: 0x30
      - series: gen_ai_server_time_to_first_token_seconds_bucket{namespace="other", gen_ai_provider_name="other", le="+Inf"}
        values: 0+9x30
    alert_rule_test:
      - { alertname: ShoalSlowFirstTokens, eval_time: 10m, exp_alerts: [] }
      - alertname: ShoalSlowFirstTokens
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, namespace: slow }
            exp_annotations:
              summary: Over 5% of requests wait more than 10 s for their first token.
