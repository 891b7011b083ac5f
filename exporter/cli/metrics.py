"""The `metrics` command, which writes one reading to stdout, or to a file for node_exporter's textfile collector."""

import sys
from argparse import Namespace

from exporter.app.features import make_report
from exporter.app.logs import ChangeLog, configure_logging
from exporter.app.once import read_once
from exporter.app.rendering import Renderer
from exporter.base.files import replace_file
from exporter.cli.settings import read_settings


def run(options: Namespace) -> int:
    config = read_settings(options)
    configure_logging(config.log)
    report = make_report(read_once(config, lambda survey: survey.is_light, simulated=options.demo), config)
    ChangeLog().update(report.results)
    text = Renderer().render(report)
    if options.output is None:
        sys.stdout.buffer.write(text)
        return 0
    try:
        replace_file(options.output, text, mode=0o644)
    except OSError as error:
        print(f"gpunode-exporter: cannot write {options.output}: {error.strerror}", file=sys.stderr)
        return 1
    return 0
