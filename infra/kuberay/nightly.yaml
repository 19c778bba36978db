# Submits each night's job to cluster.yaml's cluster. KubeRay's own RayCronJob cannot forbid an overlap.
# Set the image and the bucket, then: kubectl apply -f infra/kuberay/nightly.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: sagepipe-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 7200
  jobTemplate:
    spec:
      activeDeadlineSeconds: 75600  # this ends only the submitter: --deadline-seconds ends the job, before the next night
      backoffLimit: 3  # a new try has the same job id, so it attaches or resumes
      podFailurePolicy:
        rules:
          - action: FailJob  # bad input, or a night held back, would only repeat
            onExitCodes: {operator: In, values: [2, 3]}
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: submit
              image: registry.example.com/sagepipe:cpu
              command:
                - sagepipe
                - submit
                - --address=http://sagepipe-head-svc:8265
                - --job-id=$(JOB)
                - --deadline-seconds=77400
                - --
              args:
                - nightly
                - --nodes=s3://my-bucket/lake/nodes
                - --edges=s3://my-bucket/lake/edges
                - --model=s3://my-bucket/out/model
                - --root=s3://my-bucket/embeddings
                - --keep=14
                - --device=cuda
              env:
                - name: JOB
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: sagepipe-token, key: auth_token}
