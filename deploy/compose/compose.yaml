# GRAFANA_PASSWORD=... docker compose up --build
# Ports are published on this machine's loopback only. Set TOKENLOOM_API_KEY before you publish the server more widely.
name: tokenloom

services:
  tokenloom: &server
    image: tokenloom:cpu
    build:
      context: ../..
      target: cpu
    environment:
      - TOKENLOOM_MODEL # or several, between commas
      - TOKENLOOM_MAX_LOADED_MODELS
      - TOKENLOOM_IDLE_UNLOAD
      - TOKENLOOM_TRUNCATE_INPUTS
      - TOKENLOOM_QUANTIZE
      - TOKENLOOM_LORA
      - TOKENLOOM_DRAFT_MODEL
      - TOKENLOOM_API_KEY # one for each colleague, between commas
      - TOKENLOOM_KEY_MAX_REQUESTS
      - TOKENLOOM_KEY_TOKENS_PER_MINUTE
      - TOKENLOOM_SHARE_PREFIX_CACHE
      - TOKENLOOM_IGNORE_FIELD
      # The server cannot see that it is published on loopback. Naming its hosts keeps other sites' pages out.
      - &hosts TOKENLOOM_ALLOWED_HOST=tokenloom,embeddings,reranker${TOKENLOOM_ALLOWED_HOST:+,$TOKENLOOM_ALLOWED_HOST}
      - HF_TOKEN
      - TOKENLOOM_LOG_FORMAT=json
      - TOKENLOOM_SHUTDOWN_GRACE=30
    stop_grace_period: 40s
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - models:/cache
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped

  # These two start with --profile search, as servers of their own. compose.models.yaml puts all three in one.
  embeddings:
    <<: *server
    profiles: [search]
    command: [serve, "${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}"]
    environment: &search-environment
      - TOKENLOOM_API_KEY
      - TOKENLOOM_KEY_MAX_REQUESTS
      - TOKENLOOM_TRUNCATE_INPUTS
      - TOKENLOOM_IGNORE_FIELD
      - *hosts
      - HF_TOKEN
      - TOKENLOOM_THREADS=1
      - TOKENLOOM_LOG_FORMAT=json
      - TOKENLOOM_SHUTDOWN_GRACE=30
    ports:
      - 127.0.0.1:8001:8000

  reranker:
    <<: *server
    profiles: [search]
    command: [serve, "${RERANK_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}"]
    environment: *search-environment
    ports:
      - 127.0.0.1:8002:8000

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ../monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.0.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the Grafana user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/tokenloom.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/tokenloom.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/tokenloom.yaml:ro
      - ../monitoring/dashboard.json:/etc/dashboards/tokenloom.json:ro
      - grafana:/var/lib/grafana
    depends_on:
      - prometheus
    restart: unless-stopped

volumes:
  models:
  prometheus:
  grafana:
