"""One reading, to stdout or to a file for node_exporter's textfile collector."""

import sys
from argparse import Namespace

from exporter.checks.report import make_report
from exporter.cli.logs import ChangeLog, configure_logging
from exporter.cli.once import read_once
from exporter.cli.settings import read_settings
from exporter.collectors.page import Renderer
from exporter.sampling.surveys.catalogue import LIGHT_SURVEYS
from exporter.sources.atomic import replace_file


def run(options: Namespace) -> int:
    config = read_settings(options)
    configure_logging(config.log)
    report = make_report(read_once(config, LIGHT_SURVEYS, simulated=options.demo), config)
    ChangeLog().note(report.results)
    page = Renderer().render(report, config.web.disabled_families)
    if options.output is None:
        sys.stdout.buffer.write(page)
        return 0
    try:
        replace_file(options.output, page, mode=0o644)
    except OSError as error:
        print(f"gpunode-exporter: cannot write {options.output}: {error.strerror}", file=sys.stderr)
        return 1
    return 0
