# Downloads Reddit, trains on it with the paper's batch on each GPU and embeds it, on a cluster that ends with the job.
# Set the image and the bucket, then: kubectl apply -f infra/kuberay/reddit-job.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sagepipe-reddit
spec:
  entrypoint: >-
    sagepipe run --nodes s3://my-bucket/reddit/nodes --edges s3://my-bucket/reddit/edges --out s3://my-bucket/out
    --config /opt/sagepipe/recipes/paper.yaml --device cuda --batch-size-per-worker 512
  backoffLimit: 2  # a new try resumes from the bucket
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  preRunningDeadlineSeconds: 1800
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head drives, and the GPU machines work
      template:
        spec:
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
          initContainers:
            - name: dataset
              image: &image registry.example.com/sagepipe:cuda
              command: [sagepipe, dataset, reddit, --out, "s3://my-bucket/reddit"]
              envFrom: &storage
                - secretRef:
                    name: sagepipe-storage  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and perhaps AWS_ENDPOINT_URL
          containers:
            - name: ray-head
              image: *image
              envFrom: *storage
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: &gpus 2  # the number of GPUs
        minReplicas: *gpus
        maxReplicas: *gpus
        template:
          spec:
            securityContext: *non-root
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "7", memory: 28Gi, ephemeral-storage: 80Gi, nvidia.com/gpu: "1"}  # the cache takes 50
