"""Registers the collectors for other exporters' names. Each imports its tables only if its `compat` key is on."""

from collections.abc import Sequence

from exporter.config.schema import Compat
from exporter.core.family import Family, FamilyCollector
from exporter.core.feature import Feature


class DcgmCollector(FamilyCollector):
    """Serves dcgm-exporter's metrics when `compat.dcgm` or `compat.dcgm_4_9` is on."""

    title = "DCGM"
    families = ()

    @classmethod
    def families_under(cls, compat: Compat) -> Sequence[Family]:
        if not compat.has_dcgm_names:
            return ()
        from exporter.compat import dcgm

        return dcgm.families(compat)


class AmdCollector(FamilyCollector):
    """Serves the metrics of AMD's device-metrics-exporter when `compat.amd` is on."""

    title = "AMD"
    families = ()

    @classmethod
    def families_under(cls, compat: Compat) -> Sequence[Family]:
        if not compat.amd:
            return ()
        from exporter.compat import amd

        return amd.families(compat.amd_prefix)


FEATURE = Feature(collectors=(DcgmCollector, AmdCollector))
