apiVersion: 1
providers:
  - name: flotilla
    folder: Flotilla
    type: file
    options: {path: /etc/grafana/dashboards}
