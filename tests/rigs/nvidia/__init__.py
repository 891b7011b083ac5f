"""A stand-in libnvidia-ml.so.1, which the real pynvml loads."""
