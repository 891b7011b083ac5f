"""The GPUs' readings under the metric names of other exporters."""
