global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard look for this job name.
  - job_name: slotpool
    # /metrics needs an API key if the server has one, and an admin key to show every key's usage.
    # If it has none, remove these two lines.
    authorization:
      credentials_file: /run/secrets/api-key
    # List every gateway itself, never the load balancer.
    static_configs:
      - targets: ["slotpool:8080"]
