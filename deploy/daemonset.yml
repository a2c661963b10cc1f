# One daemon on each node. docs/clusters.md has the steps, and what a job's pod needs.
apiVersion: v1
kind: Namespace
metadata:
  name: hangsafe
  labels:
    pod-security.kubernetes.io/enforce: privileged  # for hostPID, hostPath and SYS_PTRACE
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hangsafe-watchdog
  namespace: hangsafe
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hangsafe-watchdog
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hangsafe-watchdog
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9787"
    spec:
      hostPID: true  # to see the jobs' processes
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: share-journals  # so that a pod of any user can make its folder there
          image: hangsafe:0.1.0
          command: [chmod, "1777", /run/hangsafe]
          volumeMounts:
            - {name: journals, mountPath: /run/hangsafe}
      containers:
        - name: watchdog
          image: hangsafe:0.1.0  # built from deploy/Dockerfile, and pushed to your registry
          args: [watchdog, --listen, "0.0.0.0:9787", --journal-dir, /run/hangsafe/hangsafe-0]
          env:
            - name: HANGSAFE_TOKEN
              valueFrom:
                secretKeyRef: {name: hangsafe, key: token}
          ports:
            - {name: http, containerPort: 9787}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            appArmorProfile: {type: Unconfined}  # a runtime's default profile forbids tracing outside that profile
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH, FOWNER, KILL, SETGID, SETUID, SYS_CHROOT, SYS_PTRACE]
          volumeMounts:
            - {name: journals, mountPath: /run/hangsafe}
            - {name: reports, mountPath: /var/log/hangsafe}
      volumes:
        - name: journals
          hostPath: {path: /run/hangsafe, type: DirectoryOrCreate}
        - name: reports
          hostPath: {path: /var/log/hangsafe, type: DirectoryOrCreate}
