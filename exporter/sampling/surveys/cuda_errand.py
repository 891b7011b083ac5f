"""An errand that calls the CUDA driver."""

import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from exporter.config import Config
from exporter.sampling.errands import Errand, Errands


@asynccontextmanager
async def cuda_errand(
    errands: Errands, source_class: str, config: Config, environment: Mapping[str, str]
) -> AsyncIterator[Errand]:
    # cuInit would otherwise join an MPS server, which serves one user at a time and makes the others wait.
    with tempfile.TemporaryDirectory(prefix="gpunode-no-mps-") as no_mps:
        private = {**environment, "CUDA_MPS_PIPE_DIRECTORY": no_mps}
        async with errands.start(source_class, config, environment=private, in_driver=True) as errand:
            yield errand
