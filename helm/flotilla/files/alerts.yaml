# Prometheus rules. docs/observability.md says what to do for each, and deploy/monitoring/alerts_test.yaml tests them.
groups:
  - name: flotilla
    rules:
      - alert: FlotillaModelDown
        expr: max by (namespace, model) (flotilla_router_replicas) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.model }} takes requests.
          description: Run `flotilla status` to see whether it lacks workers, is still loading or has failed.

      - alert: FlotillaServerErrors
        expr: |-
          sum by (namespace) (rate(flotilla_router_errors_total{code=~"unavailable|internal_error"}[5m]))
            > 0.02 * sum by (namespace) (rate(flotilla_router_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Server errors exceed 2% of accepted requests.
          description: Find the usage records with an error, and the failures that coordinators logged at that time.

      - alert: FlotillaNoRouter
        expr: count by (namespace) (flotilla_leader) unless count by (namespace) (flotilla_router_errors_total)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Coordinators run, but no router can be scraped.
          description: Look at the routers' pods and logs, and at Prometheus's targets.

      - alert: FlotillaNoLeader
        expr: count by (namespace) (flotilla_etcd_connected) unless sum by (namespace) (flotilla_leader) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No coordinator leads, so lost workers are not replaced.
          description: Check that a coordinator runs, and that etcd has a quorum.

      - alert: FlotillaEtcdUnreachable
        expr: count by (namespace) (flotilla_etcd_connected == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: etcd does not answer {{ $value }} of the processes.
          description: Serving goes on, but changes wait. Check etcd's quorum, its disks and the credentials.

      - alert: FlotillaModelFailed
        expr: max by (namespace, model) (flotilla_model_failed) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The newest version of {{ $labels.model }} cannot load.
          description: "`flotilla model list` gives the cause. Mend it, or roll back."

      - alert: FlotillaTooFewReplicas
        expr: |-
          max by (namespace, model) (flotilla_model_replicas{state="serving"})
            < max by (namespace, model) (flotilla_model_min_replicas)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer replicas than its minimum."
          description: Add workers to its pool, or bring back those that are cordoned or gone.

      - alert: FlotillaReplicasKeepFailing
        expr: sum by (namespace, model, kind) (increase(flotilla_replica_failures_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Replicas of {{ $labels.model }} keep failing ({{ $labels.kind }}).
          description: The coordinators' logs name the worker and the cause.

      - alert: FlotillaWorkerSetAside
        expr: max by (namespace, pool) (flotilla_workers{state="set_aside"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.pool }} has a worker that gets no shards because it failed.
          description: "`flotilla status` names it and says why. Restart it, or take its node out."

      - alert: FlotillaRequestsTurnedAway
        expr: sum by (namespace) (rate(flotilla_router_errors_total{code="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Queues are full, and clients get 429.
          description: Add workers, or have clients send less at once.

      - alert: FlotillaLongQueue
        expr: histogram_quantile(0.95, sum by (namespace, model, le) (rate(flotilla_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the sequences of {{ $labels.model }} wait more than 5 s to start.
          description: Add workers, or raise --max-num-seqs if KV use is low.

      - alert: FlotillaKvCacheTooSmall
        expr: |-
          sum by (namespace, model) (rate(flotilla_preemptions_total[5m]))
            > 0.05 * sum by (namespace, model) (rate(flotilla_queue_seconds_count[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} preempts over 5% of its sequences for lack of KV pages."
          description: Give it more memory or workers, or lower --max-num-seqs.
