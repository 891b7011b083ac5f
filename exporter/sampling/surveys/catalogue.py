"""Every survey."""

from exporter.sampling.surveys.caches import CacheSurvey
from exporter.sampling.surveys.cufft import CufftSurvey
from exporter.sampling.surveys.demo import DemoSurvey
from exporter.sampling.surveys.host import CudaSurvey, HostSurvey
from exporter.sampling.surveys.owners import AllocationSurvey, ProcessOwnerSurvey
from exporter.sampling.surveys.schedule import Survey
from exporter.sampling.surveys.software import EnvironmentSurvey, HubSurvey, ModelSurvey, StoreSurvey

SURVEYS: list[type[Survey]] = [
    HostSurvey,
    CudaSurvey,
    CacheSurvey,
    CufftSurvey,
    StoreSurvey,
    HubSurvey,
    EnvironmentSurvey,
    ModelSurvey,
    ProcessOwnerSurvey,
    AllocationSurvey,
]
DEMO_SURVEYS: list[type[Survey]] = [DemoSurvey]
SURVEYS_THAT_HOLD_GPUS = (CudaSurvey.name, CufftSurvey.name)
# For one-off commands, which may run every few seconds: nothing that calls CUDA or the Hub.
LIGHT_SURVEYS = tuple(it.name for it in SURVEYS + DEMO_SURVEYS if it not in (CudaSurvey, CufftSurvey, HubSurvey))
