"""The pages that a watcher serves: its jobs, and their incidents."""

from __future__ import annotations

import os
import time
from http import HTTPStatus

from ...evidence.owners import user_name
from ...http_server import JSON, TEXT, Request, Response
from ...respond import report_files
from ...respond.watcher import Watcher
from ..access import EVERYONE
from ..overview import by_urgency, process_rows, row_of
from . import policy, render, report_values

_HTML = "text/html; charset=utf-8"


def respond(request: Request, watcher: Watcher, viewer: int, has_token: bool) -> Response:
    """`viewer` is the user whose jobs may be shown, or EVERYONE."""
    all_jobs, all_records = by_urgency(watcher.statuses), watcher.incidents.records()
    jobs = [job for job in all_jobs if viewer in (EVERYONE, job.uid)]
    records = [record for record in all_records if viewer in (EVERYONE, record.uid)]
    wanted = request.query.get("id", "")

    def page(template: str, status: int = HTTPStatus.OK, **values: object) -> Response:
        text = render(
            template,
            served=True,
            host=os.uname().nodename,
            now=time.strftime("%H:%M:%S %Z"),
            only=viewer != EVERYONE and user_name(viewer),
            has_token=has_token,
            hidden=len(all_jobs) - len(jobs),
            **values,
        )
        headers = {"Content-Security-Policy": f"{policy(served=True)}; frame-ancestors 'none'"}
        return Response(_HTML, text.encode(), status, headers)

    def missing(what: str, is_hidden: bool) -> Response:
        status = HTTPStatus.UNAUTHORIZED if is_hidden and has_token else HTTPStatus.NOT_FOUND
        return page("missing.html", status, what="That belongs to another user." if is_hidden else what)

    if request.path == "/":
        return page("index.html", jobs=[row_of(job) for job in jobs], records=records)
    if request.path == "/login":  # a browser asks for the token when it is refused, and sends it from then on
        if viewer == EVERYONE:
            return Response(TEXT, b"", HTTPStatus.SEE_OTHER, {"Location": "./"})
        return page("missing.html", HTTPStatus.UNAUTHORIZED, what="The token was not given.")
    if request.path == "/job":
        job, own = next((job for job in jobs if job.id == wanted), None), [r for r in records if r.job_id == wanted]
        if job:
            ids = {each.id for each in job.incidents}  # a rank's own reporter knows the job by that rank
            own = [each for each in records if each.uid == job.uid and (each in own or each.incident.id in ids)]
            return page("job.html", job=row_of(job), about=job.about, processes=process_rows(job), records=own)
        if own:
            return page("ended_job.html", records=own)
        return missing("That job has ended, with no incident.", any(job.id == wanted for job in all_jobs))

    record = next((record for record in records if record.incident.id == wanted), None)
    report = watcher.incidents.report_of(record) if record else None
    if record is None or report is None:
        is_hidden = record is None and any(each.incident.id == wanted for each in all_records)
        return missing("That incident's report is no longer kept.", is_hidden)
    if request.path == "/incident.json":
        return Response(JSON, report_files.encoded(report))
    if request.path == "/incident.html":
        saved = {"Content-Disposition": f'attachment; filename="hangsafe-{record.incident.id}.html"'}
        return Response(_HTML, render("report.html", **report_values(report)).encode(), headers=saved)
    return page("report.html", record=record, **report_values(report))
