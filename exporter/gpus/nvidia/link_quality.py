"""NVLink 5's bit error rate, and the errors of the C2C link between a GPU and its Grace CPU."""

from itertools import product

from exporter.base import units
from exporter.base.records import Failure, SourceError
from exporter.core.gpu import Link
from exporter.gpus.nvidia.nvml import Fields, Requests
from exporter.gpus.source import Parts

EFFECTIVE_BER_FIELD = 220
NO_BIT_ERRORS = 15, 255  # the mantissa and the exponent
C2C_LINK_COUNT_FIELD = 170
C2C_ERROR_FIELDS = {"crc": 231, "replay": 232, "back_to_back_replay": 233}
MAX_C2C_LINKS = 16


class LinkQuality:
    """Reads one GPU's NVLink bit error rate and C2C errors.

    They have a batch of their own, so that a failure does not affect the fields that the verdict needs. Fields that the
    driver does not support are not requested again.
    """

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._c2c_link_count: int | None = None
        self._ports_without_rate: list[int] = []

    def read(self, parts: Parts, nvlink5_links: tuple[Link, ...]) -> tuple[float | None, dict[str, int]]:
        """Returns the highest bit error rate of the links that are up, and the C2C errors of all C2C links by kind."""
        ports = [link.port for link in nvlink5_links if link.up]
        if ports and ports == self._ports_without_rate:
            parts.gaps["link_bit_errors"] = Failure("unsupported")
            ports = []
        requests = (*product([EFFECTIVE_BER_FIELD], ports), *self._c2c_requests())
        if not requests:
            return None, {}
        fields = Fields(self._handle, requests)
        c2c_errors = parts.one("c2c_errors", lambda: self._c2c_errors(fields))
        return self._worst_rate(parts, fields, ports), c2c_errors or {}

    def _worst_rate(self, parts: Parts, fields: Fields, ports: list[int]) -> float | None:
        rates = parts.each("link_bit_errors", ports, lambda port: _decode_rate(fields.get(EFFECTIVE_BER_FIELD, port)))
        if gap := parts.gaps.get("link_bit_errors"):
            if ports and gap.reason == "unsupported":
                self._ports_without_rate = ports
            # The link that was not read may be the worst.
            return None
        return max(rates.values(), default=None)

    def _c2c_requests(self) -> Requests:
        if self._c2c_link_count is None:
            return (C2C_LINK_COUNT_FIELD, 0), *product(C2C_ERROR_FIELDS.values(), range(MAX_C2C_LINKS))
        return tuple(product(C2C_ERROR_FIELDS.values(), range(self._c2c_link_count)))

    def _c2c_errors(self, fields: Fields) -> dict[str, int]:
        """Returns the counts, or none for a GPU that has no C2C link or whose driver does not count its errors."""
        totals = {}
        try:
            if self._c2c_link_count is None:
                self._c2c_link_count = int(units.within(fields.get(C2C_LINK_COUNT_FIELD), 0, MAX_C2C_LINKS))
            if links := range(self._c2c_link_count):
                for error, field in C2C_ERROR_FIELDS.items():
                    totals[error] = sum(units.count(fields.get(field, link)) for link in links)
        except SourceError as error:
            if error.failure.reason != "unsupported":
                raise
            if not totals:
                self._c2c_link_count = 0
        return totals


def _decode_rate(value: float) -> float:
    """Returns the rate that NVML packs as a mantissa in bits 8 to 11 and a negative exponent of ten in bits 0 to 7."""
    mantissa, exponent = divmod(int(units.within(value, 0, 0xFFF)), 0x100)
    if (mantissa, exponent) == NO_BIT_ERRORS:
        return 0.0
    return units.within(float(f"{mantissa}e-{exponent}"), 0, 1)
