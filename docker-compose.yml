# docker compose up --scale worker=2
# A variable without a value passes through from the shell or from .env.

x-container: &container
  restart: unless-stopped
  # By default Docker keeps every line, and the tokenizer writes one for each request.
  logging: { driver: json-file, options: { max-size: 20m, max-file: "5" } }

x-service: &service
  <<: *container
  init: true
  stop_grace_period: 45s # Longer than the drain of 30 s.
  cap_drop: [ALL]

x-environment: &environment
  SHOAL_TRUST_NETWORK: "true" # The network is private, and ports are published on loopback only.
  SHOAL_CLUSTER_KEY:
  SHOAL_LOG_LEVEL:
  SHOAL_LOG_FORMAT:
  SHOAL_METRICS_LISTEN: 0.0.0.0:9464
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT-http://jaeger:4317}

x-model: &model
  SHOAL_SCHEDULER: scheduler:50053
  SHOAL_MODEL:
  HF_TOKEN:

x-worker-environment: &worker-environment
  <<: [*environment, *model]
  SHOAL_WORKER_LISTEN: 0.0.0.0:50054
  SHOAL_POOL:
  # A fixed size, because replicas that each size theirs from free memory would count it several times.
  SHOAL_KV_CACHE_TOKENS: ${SHOAL_KV_CACHE_TOKENS:-16384}
  SHOAL_CONTEXT_LENGTH:
  SHOAL_QUANTIZE:
  SHOAL_KV_CACHE_DTYPE:
  SHOAL_THREADS:
  SHOAL_DEVICE:
  SHOAL_DTYPE:
  SHOAL_NO_GRAPHS:
  SHOAL_NO_TUNING:
  SHOAL_DETERMINISTIC:
  SHOAL_MEMORY_SHARE:
  SHOAL_ADAPTER_SLOTS:
  SHOAL_MAX_ADAPTER_RANK:
  SHOAL_MAX_EXPERT_RANK:

x-model-volumes: &model-volumes
  - cache:/cache
  - ./models:/models:ro

x-check: &check
  interval: 30s
  timeout: 15s
  start_period: 30m # A first start downloads the model.

# depends_on is here for its reverse: on the way down, a service outlives those that need it.
services:
  tokenizer:
    <<: *service
    build: { context: ., dockerfile: deploy/Dockerfile, target: front }
    command: [tokenizer]
    environment:
      <<: [*environment, *model]
      SHOAL_LISTEN: 0.0.0.0:50051
      SHOAL_HTTP_LISTEN: 0.0.0.0:8000
      SHOAL_API_KEY:
      SHOAL_ALLOWED_ORIGINS:
      SHOAL_STRICT_FIELDS:
      SHOAL_SERVED_MODEL_NAME:
      SHOAL_CHAT_TEMPLATE:
      SHOAL_TOOL_FORMAT:
    ports:
      - "127.0.0.1:${SHOAL_PUBLISHED_PORT:-50051}:50051"
      - "127.0.0.1:${SHOAL_PUBLISHED_HTTP_PORT:-8000}:8000"
    volumes: *model-volumes
    depends_on: [worker]
    healthcheck:
      <<: *check
      test: [CMD, shoal, health, --address, "127.0.0.1:50051", --service, shoal.v1.InferenceService]

  scheduler:
    <<: *service
    build: { context: ., dockerfile: deploy/Dockerfile, target: front }
    command: [scheduler]
    environment:
      <<: *environment
      SHOAL_ADMIN_LISTEN: 0.0.0.0:50052
      SHOAL_SCHEDULER_LISTEN: 0.0.0.0:50053
      SHOAL_STATE_DIR: /state
      SHOAL_ADMIN_KEY:
      SHOAL_MAX_QUEUE:
      SHOAL_REBALANCE:
    ports: ["127.0.0.1:${SHOAL_PUBLISHED_ADMIN_PORT:-50052}:50052"]
    volumes: ["state:/state"]
    healthcheck:
      <<: *check
      test: [CMD, shoal, health, --address, "127.0.0.1:50052"]
      start_period: 1m

  worker: &worker
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: worker
      args: [TORCH_INDEX]
    command: [worker]
    environment:
      <<: *worker-environment
      # A draft suits only the model whose vocabulary it has, so no other service gets these.
      SHOAL_DRAFT_MODEL:
      SHOAL_DRAFT_QUANTIZE:
    volumes: *model-volumes
    depends_on: [scheduler]
    healthcheck:
      <<: *check
      test: [CMD, shoal, health, --address, "127.0.0.1:50054", --service, shoal.v1.WorkerService]

  # docker compose --profile embedder up --scale embedder=2: a second model, under the name `embed`.
  embedder:
    <<: *worker
    profiles: [embedder]
    environment:
      <<: [*environment, *model]
      SHOAL_MODEL: ${SHOAL_EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}
      SHOAL_POOL: embed
      SHOAL_WORKER_LISTEN: 0.0.0.0:50054
      SHOAL_THREADS:
    networks: &among-the-workers # Prometheus finds workers by this name.
      default: { aliases: [worker] }

  # The workers of the model that replaces `worker`'s. docs/several-models.md has the steps.
  next-worker:
    <<: *worker
    profiles: [next-model]
    command: [worker, --model, "${SHOAL_NEXT_MODEL:-}", --pool, "${SHOAL_NEXT_POOL:-}"]
    environment: *worker-environment
    networks: *among-the-workers

  # Traces, at http://127.0.0.1:16686. The cluster runs just as well without it.
  jaeger:
    <<: *container
    image: jaegertracing/jaeger:2.19.0
    ports:
      - "127.0.0.1:16686:16686"
      # OTLP over gRPC and over HTTP, so that a program on the host can add its spans to the cluster's traces.
      - "127.0.0.1:${SHOAL_PUBLISHED_OTLP_PORT:-4317}:4317"
      - "127.0.0.1:${SHOAL_PUBLISHED_OTLP_HTTP_PORT:-4318}:4318"

  # docker compose --profile observability up: a dashboard at http://127.0.0.1:3000.
  prometheus:
    <<: *container
    profiles: [observability]
    image: prom/prometheus:v3.5.0
    # Prometheus reads a key from a file, not from a variable.
    entrypoint: [sh, -c, 'printf %s "$${SHOAL_CLUSTER_KEY%% *}" > /tmp/cluster-key && exec prometheus "$$@"', sh]
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    environment:
      SHOAL_CLUSTER_KEY: ${SHOAL_CLUSTER_KEY:-none}
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/observability/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/observability/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *container
    profiles: [observability]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/shoal.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/observability/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/observability/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro

volumes:
  cache: # Downloaded models, compiled kernels, and copies of adapters.
  state: # The scheduler's desired state.
  prometheus: # The metrics' history.
