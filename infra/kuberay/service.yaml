# `sagepipe serve` as Ray Serve replicas, which follow the root that nightly.yaml publishes to.
# Set the image and the bucket, then: kubectl apply -f infra/kuberay/service.yaml
# Callers reach it at http://sagepipe-serve-serve-svc:8000, with the bearer token of the secret sagepipe-serve.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sagepipe-serve
spec:
  serveConfigV2: |
    applications:
      - name: sagepipe
        import_path: sagepipe:ray_serve_app
        route_prefix: /
        args:
          root: s3://my-bucket/embeddings
          replicas: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: sagepipe-token  # Ray's own, with the key auth_token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no replica runs on the head
      template:
        spec:
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: ray-head
              image: &image registry.example.com/sagepipe:cpu
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2  # a pod for each replica
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-cpus: "1"  # the pod's second core loads the next night
        template:
          spec:
            securityContext: *non-root
            containers:
              - name: ray-worker
                image: *image
                envFrom:
                  - secretRef:
                      name: sagepipe-storage  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and perhaps AWS_ENDPOINT_URL
                env:
                  - name: SAGEPIPE_TOKEN
                    valueFrom:
                      secretKeyRef: {name: sagepipe-serve, key: token}
                resources:
                  limits: {cpu: "2", memory: 12Gi, ephemeral-storage: 60Gi}  # two nights of Reddit's size, and the cache
