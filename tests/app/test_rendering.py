"""Rendering /metrics from a Report."""

import gc
import weakref

from exporter.app.demo import simulated_surveys
from exporter.app.features import make_report
from exporter.app.rendering import Renderer
from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.snapshot import Snapshot


def test_a_rendered_report_is_freed_without_the_garbage_collector():
    renderer = Renderer()
    report = make_report(Snapshot(Moment(0, 0), records=simulated_surveys()), Config())
    reference = weakref.ref(report)
    gc.disable()
    try:
        assert b"gpunode_jit_cache" in renderer.render(report)
        del report
        assert reference() is None
    finally:
        gc.enable()
