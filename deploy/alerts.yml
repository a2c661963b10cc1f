# Prometheus alert rules for `hangsafe watchdog`. See docs/reference/metrics.md.
groups:
  - name: hangsafe
    rules:
      # The watcher has already proven the deadlock or waited out the stall, so these need no `for`.
      - alert: HangsafeDeadlock
        expr: hangsafe_hung{verdict="deadlock"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_name }} is deadlocked on {{ $labels.instance }} ({{ $labels.cause }})"
          description: "It cannot go on. The report names the lines to read."
          report: &report >-
            {{ range printf "topk(1, hangsafe_incident_timestamp_seconds{instance=%q,job_name=%q,verdict=%q,cause=%q})"
            $labels.instance $labels.job_name $labels.verdict $labels.cause | query -}}
            http://{{ $labels.instance }}/incident?id={{ .Labels.incident }}{{ end }}

      - alert: HangsafeStalled
        expr: hangsafe_hung{verdict="stalled"} == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job_name }} is stalled on {{ $labels.instance }} ({{ $labels.cause }})"
          description: "Its root blocker shows no progress. The report names it."
          report: *report

      # A series begins at 1 with its first incident, which `increase` alone would miss.
      - alert: HangsafeDeadlockEnded
        expr: >-
          (
            increase(hangsafe_incidents_total{verdict="deadlock"}[10m]) > 0
            or hangsafe_incidents_total{verdict="deadlock"}
              unless hangsafe_incidents_total{verdict="deadlock"} offset 10m
          )
          unless hangsafe_hung == 1
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.job_name }} had a deadlock on {{ $labels.instance }} ({{ $labels.cause }})"
          description: "It raised DeadlockError or was killed."
          report: *report

      # A pause that the job has had before, as for an evaluation or a checkpoint, stays quiet.
      - alert: HangsafeStepsStopped
        expr: >-
          min without (pid) (hangsafe_seconds_since_step and hangsafe_steps_total >= 5)
          > clamp_min(4 * max without (pid) (hangsafe_longest_step_gap_seconds), 600)
          unless on (instance, job_name) hangsafe_hung == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job_name }} has stopped stepping on {{ $labels.instance }}"
          description: "It has counted no step for {{ $value | humanizeDuration }}, however busy it looks."

      - alert: HangsafeProcessStopped
        expr: hangsafe_process_stopped == 1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "pid {{ $labels.pid }} of {{ $labels.job_name }} is stopped on {{ $labels.instance }}"
          description: "A signal or a debugger stopped it, and it still holds its memory and GPUs."

      - alert: HangsafeWatchdogDown
        expr: up{job="hangsafe"} == 0 or hangsafe_watcher_look_age_seconds > 60
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The hangsafe watchdog on {{ $labels.instance }} is not watching"
          description: "Jobs run on, but their hangs raise no alert. See `journalctl -u hangsafe-watchdog`."

      - alert: HangsafeWatchdogErrors
        expr: increase(hangsafe_watcher_errors_total[10m]) > 0 or hangsafe_watcher_unreadable_journals > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The hangsafe watchdog on {{ $labels.instance }} cannot read a journal or write a report"
          description: "Its log says why. A job with a newer hangsafe needs a newer watchdog."
