# API_KEY=... GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up
# For GPUs, add: -f deploy/compose.cuda.yaml
# SLOTPOOL_STORE=postgresql://... keeps responses, batches and usage there, and not in the volume state.
name: slotpool

services:
  slotpool:
    image: slotpool:cpu
    build: {context: .., dockerfile: deploy/docker/Dockerfile.cpu}
    command:
      - -hf
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --api-key-file
      - /run/secrets/api-key
      - --log-format
      - json
    init: true # it collects the children that a dead worker leaves
    environment: [HF_TOKEN, SLOTPOOL_STORE, OTEL_EXPORTER_OTLP_ENDPOINT, OTEL_EXPORTER_OTLP_HEADERS]
    secrets: [api-key]
    volumes: ["models:/cache", "state:/state"]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 10s
      start_period: 30m # the first start downloads the model
    stop_grace_period: 105s # longer than --drain-timeout and the writing of a disk tier
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api-key]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the Grafana user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/slotpool.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/slotpool.json:/etc/grafana/dashboards/slotpool.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

secrets:
  api-key: {environment: API_KEY}

volumes:
  models:
  state:
  prometheus:
  grafana:
