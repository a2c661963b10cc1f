"""The shipped configuration, rules and dashboard, in a real Prometheus."""

import contextlib
import http.client
import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.jobs import Daemon, Job
from tests.watchdog.programs import STALL

DEPLOY = Path(__file__).parents[2] / "deploy"

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="Prometheus is not installed; on Debian, apt-get install prometheus",
)


def query(prometheus, expression):
    port = prometheus.wait_for(r'msg="Listening on" address=127.0.0.1:(\d+)')[1]
    prometheus.wait_for("Server is ready")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)) as connection:
        connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
        answer = json.load(connection.getresponse())
    assert answer["status"] == "success", answer
    return [series["metric"] for series in answer["data"]["result"]]


def test_stopped_steps_raise_an_alert_unless_the_job_has_paused_as_long_before(tmp_path):
    def case(longest_gap, alerts):
        values = {
            "seconds_since_step": "0+60x20",
            "steps_total": "9x20",
            "longest_step_gap_seconds": f"{longest_gap}x20",
        }
        series = [{"series": f'hangsafe_{name}{{pid="1"}}', "values": text} for name, text in values.items()]
        samples = [{"labels": "{}", "value": 1}] * alerts
        query = {"expr": 'count(ALERTS{alertname="HangsafeStepsStopped"})', "eval_time": "15m", "exp_samples": samples}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query]}

    rules = {"rule_files": [str(DEPLOY / "alerts.yml")], "tests": [case(1, alerts=1), case(400, alerts=0)]}
    (tmp_path / "test.yml").write_text(json.dumps(rules))
    assert subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], timeout=60).returncode == 0


def test_open_work_and_the_last_step_have_an_age(tmp_path):
    source = """
        import hangsafe as hs
        from hangsafe.runtime import count_step
        count_step(), count_step()
        with hs.work("request 17"):
            input()
        input()
    """
    with Job(tmp_path, source, watch=["--listen=127.0.0.1:0"]) as job:
        job.until(lambda: job.metric("hangsafe_oldest_work_seconds"), "the work")
        assert job.metric("hangsafe_seconds_since_step") > job.metric("hangsafe_longest_step_gap_seconds")
        job.send()
        job.until(lambda: job.metric("hangsafe_oldest_work_seconds") == 0, "its end")


def test_the_alert_fires_and_resolves(tmp_path):
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus.yml"], check=True, timeout=60)
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(tmp_path / "daemon", tmp_path / "journals", "--stall-after=1", timeout=100))
        config = (DEPLOY / "prometheus.yml").read_text().replace('["127.0.0.1:9093"]', "[]")  # no Alertmanager
        (tmp_path / "prometheus.yml").write_text(config.replace("15s", "1s").replace(":9787", f":{daemon.port}"))
        shutil.copy(DEPLOY / "alerts.yml", tmp_path)
        command = ["prometheus", f"--config.file={tmp_path}/prometheus.yml", "--web.listen-address=127.0.0.1:0"]
        prometheus = stack.enter_context(
            Job(tmp_path / "prometheus", "", command=[*command, "--storage.tsdb.path=data"], timeout=100)
        )
        job = stack.enter_context(Job(tmp_path / "job", STALL, env={**daemon.job_env, "HANGSAFE_STALL_AFTER": "600"}))

        (alert,) = prometheus.until(lambda: query(prometheus, 'ALERTS{alertstate="firing"}'), "the alert to fire")
        assert (alert["alertname"], alert["job_name"]) == ("HangsafeStalled", "job.py")
        subprocess.run(["promtool", "check", "metrics"], input=daemon.scrape(), text=True, check=True, timeout=60)

        for panel in json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]:
            expression = re.sub(r"\$(instance|job_name)", ".*", panel["targets"][0]["expr"])
            expression = expression.replace("$__rate_interval", "1m")
            for name in re.findall(r"hangsafe_\w+", expression):
                assert f"# TYPE {name.removesuffix('_bucket')} " in daemon.scrape()
            if "collective" in expression:  # this job has no ranks
                assert query(prometheus, expression) == []
            else:
                prometheus.until(lambda each=expression: query(prometheus, each), f"data for {panel['title']}")

        job.send()
        prometheus.until(lambda: not query(prometheus, "ALERTS"), "the alert to resolve")
        assert query(prometheus, "hangsafe_hung == 0")
