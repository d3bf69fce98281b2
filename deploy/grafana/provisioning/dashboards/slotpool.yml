apiVersion: 1
providers:
  - name: slotpool
    type: file
    options: {path: /etc/grafana/dashboards}
