# Set url to where your team can read docs/runbook.md. Each alert's runbook_url is this URL plus the alert's anchor.
groups:
  - name: gpunode-runbook
    rules:
      - record: gpunode:runbook:info
        expr: vector(1)
        labels: {url: docs/runbook.md}
