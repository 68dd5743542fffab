"""Serves a watch's figures to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.kinds import KINDS

from .folder_watch import FolderWatch, Totals


class Metrics:
    def __init__(self, host: str, port: int) -> None:
        registry = CollectorRegistry()
        self._findings = Counter("tapreport_findings", "Findings.", ["kind", "severity"], registry=registry)
        self._steps = Counter("tapreport_steps", "Steps that were checked.", registry=registry)
        self._dropped = Counter("tapreport_dropped_steps", "Steps that some rank has no record of.", registry=registry)
        self._lag = Gauge("tapreport_lag_seconds", "The age of the oldest step that waits.", registry=registry)
        self._counted = Totals()
        for kind in KINDS:  # `increase` does not see a series' first sample, so each starts at 0
            for severity in ("fault", "note"):
                self._findings.labels(kind, severity)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "it is no host name"
            message = f"cannot serve metrics on {host}, port {port}: {cause}"
            raise InputError(message, redacted=f"cannot serve metrics on port {port}: {cause}") from None
        self.port = self._server.server_port

    def count(self, finding: Finding) -> None:
        """No text from a tap becomes a label."""
        self._findings.labels(finding.kind if finding.kind in KINDS else "other", finding.severity).inc()

    def update(self, watch: FolderWatch) -> None:
        totals = watch.totals
        self._steps.inc(totals.steps - self._counted.steps)
        self._dropped.inc(totals.dropped_steps - self._counted.dropped_steps)
        self._lag.set(watch.lag_seconds)
        self._counted = totals

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
