# A simulated node with Prometheus and Grafana, on loopback: docker compose -f deploy/compose.yaml up --build
name: gpunode-demo
services:
  gpunode-exporter:
    build: {context: .., dockerfile: deploy/Containerfile}
    command: [--demo, "--web.listen-address=:19835"]
    ports: ["127.0.0.1:19835:19835"]
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/gpunode/fleet.json
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards/gpunode:ro
    ports: ["127.0.0.1:3000:3000"]
