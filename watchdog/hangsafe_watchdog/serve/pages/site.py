"""The pages that a watcher serves: its jobs, and their incidents."""

from __future__ import annotations

from http import HTTPStatus

from hangsafe_watchdog.respond import report_files
from hangsafe_watchdog.respond.incidents import Record
from hangsafe_watchdog.respond.watcher import Watcher

from ..overview import by_urgency, process_rows, row_of
from ..server import HttpError, Request
from . import render, report_page

_HTML = "text/html; charset=utf-8"


def respond(request: Request, watcher: Watcher) -> tuple[str, bytes]:
    jobs = by_urgency([job for job in watcher.statuses if request.may_see(job.uid)])
    records = [record for record in watcher.incidents.records() if request.may_see(record.uid)]
    wanted = request.query.get("id", "")
    if request.path == "/":
        page = render("index.html", jobs=[row_of(job) for job in jobs], incidents=records, served=True)
    elif request.path == "/job":
        job = next((job for job in jobs if job.id == wanted), None)
        if job is None:
            raise HttpError(HTTPStatus.NOT_FOUND, "that job has ended, or is not yours; see /")
        own = [record for record in records if (record.uid, record.name) == (job.uid, job.name)]
        page = render("job.html", job=row_of(job), processes=process_rows(job), incidents=own, served=True)
    elif request.path == "/incident.json":
        return "application/json", report_files.encoded(_find(records, wanted).report)
    else:
        page = report_page(_find(records, wanted).report, json_url=f"incident.json?id={wanted}")
    return _HTML, page.encode()


def _find(records: list[Record], wanted: str) -> Record:
    for record in records:
        if record.id == wanted:
            return record
    raise HttpError(HTTPStatus.NOT_FOUND, "that incident is no longer kept, or is not yours; see /")
