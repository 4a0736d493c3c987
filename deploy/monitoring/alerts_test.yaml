# For `promtool test rules`. Each alert is silent through a near miss, and then fires.
rule_files: [../../helm/flotilla/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one router that still has a replica keeps it quiet
    interval: 1m
    input_series:
      - series: flotilla_router_replicas{namespace="ml", model="chat", pod="a"}
        values: 0x20
      - series: flotilla_router_replicas{namespace="ml", model="chat", pod="b"}
        values: 1x9 0x10
    alert_rule_test:
      - {alertname: FlotillaModelDown, eval_time: 11m, exp_alerts: []}
      - alertname: FlotillaModelDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml, model: chat}
            exp_annotations:
              summary: No replica of chat takes requests.
              description: Run `flotilla status` to see whether it lacks workers, is still loading or has failed.

  - name: clients' own mistakes and a rare failure keep it quiet
    interval: 1m
    input_series:
      - series: flotilla_router_requests_total{namespace="ml", model="chat"}
        values: 0+1000x40
      - series: flotilla_router_errors_total{namespace="ml", code="invalid_request"}
        values: 0+500x40
      - series: flotilla_router_errors_total{namespace="ml", code="unavailable"}
        values: 0+10x20 300+100x19
    alert_rule_test:
      - {alertname: FlotillaServerErrors, eval_time: 20m, exp_alerts: []}
      - alertname: FlotillaServerErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml}
            exp_annotations:
              summary: Server errors exceed 2% of accepted requests.
              description: Find the usage records with an error, and the failures that coordinators logged at that time.

  - name: the last router goes
    interval: 1m
    input_series:
      - series: flotilla_leader{namespace="ml"}
        values: 1x20
      - series: flotilla_router_errors_total{namespace="ml", code="unavailable"}
        values: 0x9 stale
    alert_rule_test:
      - {alertname: FlotillaNoRouter, eval_time: 11m, exp_alerts: []}
      - alertname: FlotillaNoRouter
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml}
            exp_annotations:
              summary: Coordinators run, but no router can be scraped.
              description: Look at the routers' pods and logs, and at Prometheus's targets.

  - name: the leader goes, and the standby is not elected
    interval: 1m
    input_series:
      - series: flotilla_etcd_connected{namespace="ml"}
        values: 1x20
      - series: flotilla_leader{namespace="ml", pod="a"}
        values: 1x9 stale
      - series: flotilla_leader{namespace="ml", pod="b"}
        values: 0x20
    alert_rule_test:
      - {alertname: FlotillaNoLeader, eval_time: 11m, exp_alerts: []}
      - alertname: FlotillaNoLeader
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml}
            exp_annotations:
              summary: No coordinator leads, so lost workers are not replaced.
              description: Check that a coordinator runs, and that etcd has a quorum.

  - name: a short outage keeps it quiet
    interval: 1m
    input_series:
      - series: flotilla_etcd_connected{namespace="ml", pod="a"}
        values: 1 0 1x7 0x10
      - series: flotilla_etcd_connected{namespace="ml", pod="b"}
        values: 1x20
    alert_rule_test:
      - {alertname: FlotillaEtcdUnreachable, eval_time: 2m, exp_alerts: []}
      - alertname: FlotillaEtcdUnreachable
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml}
            exp_annotations:
              summary: etcd does not answer 1 of the processes.
              description: Serving goes on, but changes wait. Check etcd's quorum, its disks and the credentials.

  - name: an update fails
    interval: 1m
    input_series:
      - series: flotilla_model_failed{namespace="ml", model="chat"}
        values: 0x9 1x10
    alert_rule_test:
      - {alertname: FlotillaModelFailed, eval_time: 9m, exp_alerts: []}
      - alertname: FlotillaModelFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, model: chat}
            exp_annotations:
              summary: The newest version of chat cannot load.
              description: "`flotilla model list` gives the cause. Mend it, or roll back."

  - name: a replica may take a while to load
    interval: 1m
    input_series:
      - series: flotilla_model_min_replicas{namespace="ml", model="chat"}
        values: 2x40
      - series: flotilla_model_replicas{namespace="ml", model="chat", state="serving"}
        values: 1x9 2x4 1x25
      - series: flotilla_model_replicas{namespace="ml", model="chat", state="forming"}
        values: 1x40
    alert_rule_test:
      - {alertname: FlotillaTooFewReplicas, eval_time: 20m, exp_alerts: []}
      - alertname: FlotillaTooFewReplicas
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, model: chat}
            exp_annotations:
              summary: chat has fewer replicas than its minimum.
              description: Add workers to its pool, or bring back those that are cordoned or gone.

  - name: one burst of failures keeps it quiet
    interval: 1m
    input_series:
      - series: flotilla_replica_failures_total{namespace="ml", model="chat", kind="lost"}
        values: 0 8x59
      - series: flotilla_replica_failures_total{namespace="ml", model="chat", kind="crash"}
        values: 0x19 1x4 2x4 3x4 4x4 5x4 6x4
    alert_rule_test:
      - {alertname: FlotillaReplicasKeepFailing, eval_time: 22m, exp_alerts: []}
      - alertname: FlotillaReplicasKeepFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, model: chat, kind: crash}
            exp_annotations:
              summary: Replicas of chat keep failing (crash).
              description: The coordinators' logs name the worker and the cause.

  - name: a brief spell keeps it quiet
    interval: 1m
    input_series:
      - series: flotilla_workers{namespace="ml", pool="h100", state="set_aside"}
        values: 0 1x2 0x5 1x20
      - series: flotilla_workers{namespace="ml", pool="h100", state="idle"}
        values: 3x30
    alert_rule_test:
      - {alertname: FlotillaWorkerSetAside, eval_time: 15m, exp_alerts: []}
      - alertname: FlotillaWorkerSetAside
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pool: h100}
            exp_annotations:
              summary: The pool h100 has a worker that gets no shards because it failed.
              description: "`flotilla status` names it and says why. Restart it, or take its node out."

  - name: one burst keeps it quiet
    interval: 1m
    input_series:
      - series: flotilla_router_errors_total{namespace="ml", code="overloaded"}
        values: 0 50x8 60+10x10
    alert_rule_test:
      - {alertname: FlotillaRequestsTurnedAway, eval_time: 7m, exp_alerts: []}
      - alertname: FlotillaRequestsTurnedAway
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml}
            exp_annotations:
              summary: Queues are full, and clients get 429.
              description: Add workers, or have clients send less at once.

  - name: the slow share grows from 2% to 20%
    interval: 1m
    input_series:
      - series: flotilla_queue_seconds_bucket{namespace="ml", model="chat", le="5.0"}
        values: 0+98x20 2040+80x19
      - series: flotilla_queue_seconds_bucket{namespace="ml", model="chat", le="10.0"}
        values: 0+100x40
      - series: flotilla_queue_seconds_bucket{namespace="ml", model="chat", le="+Inf"}
        values: 0+100x40
    alert_rule_test:
      - {alertname: FlotillaLongQueue, eval_time: 20m, exp_alerts: []}
      - alertname: FlotillaLongQueue
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, model: chat}
            exp_annotations:
              summary: Over 5% of the sequences of chat wait more than 5 s to start.
              description: Add workers, or raise --max-num-seqs if KV use is low.

  - name: a few preemptions keep it quiet
    interval: 1m
    input_series:
      - series: flotilla_queue_seconds_count{namespace="ml", model="chat"}
        values: 0+100x50
      - series: flotilla_preemptions_total{namespace="ml", model="chat"}
        values: 0+2x20 60+20x29
    alert_rule_test:
      - {alertname: FlotillaKvCacheTooSmall, eval_time: 20m, exp_alerts: []}
      - alertname: FlotillaKvCacheTooSmall
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, model: chat}
            exp_annotations:
              summary: chat preempts over 5% of its sequences for lack of KV pages.
              description: Give it more memory or workers, or lower --max-num-seqs.
