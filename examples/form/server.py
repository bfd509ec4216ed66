"""Serve the example form on localhost, and append each report to a CSV file.

python examples/form/server.py reports.csv
evenhand reconstruct reports.csv --scheme examples/form/scheme.toml
"""

import argparse
import csv
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock
from urllib.parse import urlsplit

from evenhand.privacy import SUFFIX, Scheme

FORM_DIRECTORY = Path(__file__).parent
MAX_BODY_BYTES = 1_000
RECEIPT_PATTERN = re.compile("[0-9a-f]{32}")  # the idempotency key that the page generates for a report


class ReportStore:
    """A CSV file that stores one report per receipt, so that retries are idempotent."""

    def __init__(self, path, fields):
        self.path, self.fields, self.lock, self.receipts = Path(path), fields, Lock(), set()
        with suppress(FileNotFoundError), self.path.open(newline="", encoding="utf-8") as file:
            rows = csv.DictReader(file)
            if rows.fieldnames not in (None, fields):
                raise SystemExit(f"{path} does not have the columns {', '.join(fields)}. Name a new file.")
            self.receipts = {row["receipt"] for row in rows}

    def add_report(self, report):
        with self.lock:
            if report["receipt"] in self.receipts:
                return
            with self.path.open("a", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, self.fields)
                if not file.tell():
                    writer.writeheader()
                writer.writerow(report)
            self.receipts.add(report["receipt"])


def is_report(body, valid_reports_by_field):
    return (
        isinstance(body, dict)
        and body.keys() == {"receipt", *valid_reports_by_field}
        and isinstance(body["receipt"], str)
        and RECEIPT_PATTERN.fullmatch(body["receipt"])
        and all(body[field] in reports for field, reports in valid_reports_by_field.items())
    )


def make_server(output, port=0):
    scheme = Scheme.load(FORM_DIRECTORY / "scheme.toml")
    valid_reports_by_field = {name + SUFFIX: mechanism.reports.tolist() for name, mechanism in scheme.items()}
    store = ReportStore(output, ["receipt", *valid_reports_by_field])
    pages = {
        "/": ("text/html", (FORM_DIRECTORY / "index.html").read_bytes()),
        "/form.js": ("text/javascript", (FORM_DIRECTORY / "form.js").read_bytes()),
        "/state.js": ("text/javascript", (FORM_DIRECTORY / "state.js").read_bytes()),
        "/randomize.js": ("text/javascript", scheme.to_js().encode()),  # what `evenhand export` prints
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(urlsplit(self.path).path)
            return self.send_content(200, *page) if page else self.send_content(404)

        def do_POST(self):
            report = None
            with suppress(ValueError):
                if 0 < (length := int(self.headers.get("Content-Length", 0))) <= MAX_BODY_BYTES:
                    report = json.loads(self.rfile.read(length))
            if self.path != "/reports" or not is_report(report, valid_reports_by_field):
                return self.send_content(400)
            store.add_report(report)
            return self.send_content(200)

        def send_content(self, status, content_type="text/plain", body=b""):
            self.send_response(status)
            self.send_header("Content-Type", f"{content_type}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            """Disable logging, because addresses and timestamps would link reports to people."""

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="the CSV file of reports")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    with make_server(arguments.output, arguments.port) as server, suppress(KeyboardInterrupt):
        print(f"The form is at http://127.0.0.1:{server.server_port}/")
        server.serve_forever()
