# Prometheus's alert rules for Shoal. See docs/observability.md, and alerts_test.yml for their tests.
# The label `namespace` tells clusters apart, as it does on Kubernetes. One cluster needs no such label.
# The label `model` tells a cluster's pools apart.
groups:
  - name: shoal
    rules:
      # The count of workers comes from the scheduler, and is gone when the scheduler is. So the rule starts
      # from the clusters that have any service left. A pause is an operator's choice, and not an outage.
      - alert: ShoalNoWorkers
        expr: |
          (
            count by (namespace) (shoal_build_info)
            unless on (namespace) shoal_workers{state=~"ready|paused|released"} > 0
          )
          or absent(shoal_build_info)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker takes requests, or the scheduler is gone. See `shoal admin get-cluster`.

      # A pool that is scaled to nothing on purpose stays quiet until somebody asks for it.
      - alert: ShoalModelWithoutWorkers
        expr: |
          (
            sum by (namespace, model) (shoal_requests_waiting) > 0
            unless on (namespace, model) shoal_workers{state=~"ready|paused|released"} > 0
          )
          and on (namespace) shoal_workers{state=~"ready|paused|released"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Requests wait for a model that has no worker. See `shoal admin get-cluster`.

      - alert: ShoalAdapterMissing
        expr: sum by (namespace, model) (shoal_adapter_problems) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A worker cannot get an adapter's files. `shoal admin get-cluster` says why.

      # A worker that is starting may hold other weights, but it answers nothing with them.
      - alert: ShoalMixedWeights
        expr: |
          count by (namespace, model) (
            count by (namespace, model, weights_fingerprint) (shoal_worker_info{state=~"ready|paused"})
          ) > 1
          unless on (namespace, model) shoal_weights_updating == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Workers answer with different weights, and no update is under way. Update the weights again.

      - alert: ShoalQueueGrowing
        expr: |
          sum by (namespace, model) (shoal_requests_waiting) > 10
          and sum by (namespace, model) (deriv(shoal_requests_waiting[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The queue keeps growing. Add workers, or resume the cluster if it is paused.

      # Bad requests, wrong keys and callers that hang up are not the cluster's errors. A full queue is.
      - alert: ShoalErrors
        expr: |
          sum by (namespace) (
            rate(shoal_calls_total{status=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED"}[5m])
          )
          / sum by (namespace) (rate(shoal_calls_total[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of calls fail. The tokenizers' logs give each one's reason.

      - alert: ShoalSlowFirstTokens
        expr: |
          histogram_quantile(
            0.95,
            sum by (namespace, model, le) (
              rate(gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="shoal"}[5m])
            )
          ) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of requests wait more than 10 s for their first token.
