# Retrain on one GPU every six hours. With nothing new, the pod ends in seconds. See docs/retraining.md.
# The GPU node needs NVIDIA driver 580 or newer.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: raypipe-retrain
spec:
  schedule: "0 */6 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3  # a new pod resumes the run
      podFailurePolicy:
        rules:
          - action: FailJob  # bad data or settings, which another try would not mend
            onExitCodes: {operator: In, values: [2]}
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: raypipe
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: retrain
              image: raypipe:0.1.0
              command: [raypipe, retrain, "s3://lab/data", --registry, "s3://lab/registry", --minutes, "10", --local]
              resources:
                requests: {cpu: "8", memory: 24Gi}
                limits: {memory: 24Gi, nvidia.com/gpu: "1"}
