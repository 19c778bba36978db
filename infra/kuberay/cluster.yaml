# A lasting cluster for `sagepipe submit`, whose GPU machines exist only while a job needs them.
# Set the image, then: kubectl apply -f infra/kuberay/cluster.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sagepipe
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: sagepipe-token  # with the key auth_token
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # the head drives, and the GPU machines work
    template:
      spec:
        securityContext: &non-root
          runAsNonRoot: true
          runAsUser: 1000
        containers:
          - name: ray-head
            image: &image registry.example.com/sagepipe:cuda
            envFrom: &storage
              - secretRef:
                  name: sagepipe-storage  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and perhaps AWS_ENDPOINT_URL
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 2  # the number of GPUs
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
