"""Reads the hardware that carries the GPUs' data: RDMA ports, the PCIe tree and NVSwitches."""
