apiVersion: v2
name: gpunode-exporter
description: Prometheus exporter for AMD and NVIDIA GPU nodes
version: 0.1.0
appVersion: 0.1.0
