# One training run on a cluster of its own, for KubeRay 1.6 or newer. See docs/clusters.md.
# Change the image to the one that you built from the Dockerfile, and give the service account access to the bucket.
# GPU nodes need NVIDIA driver 580 or newer.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypipe-train
spec:
  entrypoint: python /opt/raypipe/jobs/self_train.py s3://lab/data --out s3://lab/run --workers 4 --minutes 30
  backoffLimit: 3  # a new cluster resumes the run from its last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: raypipe
          containers:
            - name: head
              image: raypipe:0.1.0
              resources:
                requests: {cpu: "2", memory: 12Gi}
                limits: {cpu: "4", memory: 12Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: raypipe
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: raypipe:0.1.0
                resources:
                  requests: {cpu: "14", memory: 48Gi}
                  limits: {cpu: "14", memory: 48Gi, nvidia.com/gpu: "1"}
