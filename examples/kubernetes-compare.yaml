# Prints the verdict of the trial in kubernetes-trial.yaml. It needs no GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: vllm-compare
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: compare
          image: registry.example.com/vllm-prefill:v0.24.0
          command: [vllm-prefill, compare, /traces]
          volumeMounts:
            - {name: traces, mountPath: /traces, readOnly: true}
      volumes:
        - name: traces
          persistentVolumeClaim: {claimName: vllm-traces}
