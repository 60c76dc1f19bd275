global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gpulb  # The alerts look for jobs with gpulb in their name.
    static_configs:
      - targets: ["127.0.0.1:8401"]  # Each replica's admin.listen.
    # With admin.token:
    # authorization: {credentials_file: /etc/prometheus/gpulb-token}
