# A trial on several replicas. docs/trial.md gives the steps. No cluster has run this file.
# It needs a secret named vllm, with the key api-key.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-traces
spec:
  # Every replica records here, and they agree here on when to switch.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-live-profile
data:
  # Set trial_minutes to start a trial, with no restart. Keep the last line break.
  live.yaml: |
    format: 1
    trial_minutes: 0
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  # One pod is replaced at a time, and that needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # A Service named vllm would otherwise set VLLM_PORT to a URL, which stops vLLM.
      enableServiceLinks: false
      # The preStop sleep, then SHUTDOWN_TIMEOUT, and 30 s for vLLM to exit.
      terminationGracePeriodSeconds: 340
      containers:
        - name: vllm
          image: registry.example.com/vllm-prefill:v0.24.0
          args: ["--served-model-name", "chat"]
          env:
            - {name: PROFILE, value: adaptive}
            - {name: MODEL, value: Qwen/Qwen2.5-1.5B-Instruct}
            - {name: RECORD_TRACE, value: /traces}
            - {name: LIVE_PROFILE, value: /live/live.yaml}
            # Set this above your longest request, or a drain cuts it off.
            - {name: SHUTDOWN_TIMEOUT, value: "300"}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The pod serves on while the Service takes it out. Then it finishes its open requests.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: traces, mountPath: /traces}
            # The whole folder: a subPath mount never sees a change.
            - {name: live, mountPath: /live, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: traces
          persistentVolumeClaim: {claimName: vllm-traces}
        - name: live
          configMap: {name: vllm-live-profile}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Leave this out if the cluster has no Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
