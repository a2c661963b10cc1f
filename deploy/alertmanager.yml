# A whole Alertmanager configuration: prometheus-alertmanager --config.file=deploy/alertmanager.yml
# To add to your own, copy the inner route, the inhibit rule and the receiver `hangsafe`.
route:
  receiver: nobody
  routes:
    - matchers: ['alertname =~ "Hangsafe.*"']
      receiver: hangsafe
      # Every host of a hung job raises the alert, and this makes one message of them.
      group_by: [alertname, job_name, cause]
      group_wait: 20s
      group_interval: 5m
      repeat_interval: 4h

inhibit_rules:
  - source_matchers: ['alertname = "HangsafeDeadlock"']
    target_matchers: ['alertname = "HangsafeDeadlockEnded"']
    equal: [job_name, cause]

receivers:
  - name: nobody
  - name: hangsafe
    # Slack's form of message, which Mattermost and Rocket.Chat take too. Put your incoming webhook's URL here.
    slack_configs:
      - api_url: http://127.0.0.1:8065/hooks/replace-me
        send_resolved: true
        title: "[{{ .Status }}] {{ (index .Alerts 0).Annotations.summary }}"
        title_link: "{{ (index .Alerts 0).Annotations.report }}"
        text: >-
          {{ with index .Alerts 0 }}{{ .Annotations.description }}
          {{ with .Labels.cause }}Cause: {{ . }}.{{ end }}
          {{ with .Annotations.report }}Report: {{ . }}{{ end }}{{ end }}
