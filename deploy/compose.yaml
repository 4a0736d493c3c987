# A cluster on one machine, with Prometheus and Grafana. docs/containers.md says how to run it.
name: flotilla

x-role: &role
  image: flotilla:local
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  pull_policy: never
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  volumes: ["cache:/cache"]
  # Just over the 25 s that a role has to drain.
  stop_grace_period: 30s
  depends_on: [etcd]

x-environment: &environment
  FLOTILLA_ETCD: http://etcd:2379
  # Those with no value come from the shell, if it has them.
  FLOTILLA_CLUSTER_SECRET:
  HF_TOKEN:
  HF_ENDPOINT:

services:
  router:
    <<: *role
    environment:
      <<: *environment
      FLOTILLA_API_KEY:
    command: [router]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]

  coordinator:
    <<: *role
    environment: *environment
    command: [coordinator, "--listen=0.0.0.0:7100", "--model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]

  worker:
    <<: *role
    environment: *environment
    command: [worker, "--listen=0.0.0.0:7000", "--device=cpu"]

  etcd:
    image: quay.io/coreos/etcd:v3.5.21
    restart: unless-stopped
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes: ["etcd:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/flotilla/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/serving.json
    volumes:
      - ./compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/flotilla.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/flotilla.yaml:ro
      - ../helm/flotilla/files/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

volumes:
  cache:
  etcd:
  grafana:
  prometheus:
