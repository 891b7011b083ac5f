apiVersion: v2
name: gpunode-exporter
description: Prometheus exporter for AMD and NVIDIA GPU nodes
# scripts/generate.py copies these from exporter/__init__.py. appVersion is the image's default tag.
version: 0.2.0
appVersion: 0.2.0
