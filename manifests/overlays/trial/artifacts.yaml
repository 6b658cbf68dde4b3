# The default artifact repository of every workflow in this namespace. Argo keeps the report there.
# If your cluster has no default, copy this file, and give it your own endpoint and bucket.
apiVersion: v1
kind: ConfigMap
metadata:
  name: artifact-repositories
  annotations:
    workflows.argoproj.io/default-artifact-repository: repository
data:
  repository: |
    s3:
      endpoint: lorimer-minio.lorimer:9000
      insecure: true
      bucket: lorimer
      keyFormat: "argo/{{workflow.name}}/{{pod.name}}"
      accessKeySecret: { name: lorimer-credentials, key: AWS_ACCESS_KEY_ID }
      secretKeySecret: { name: lorimer-credentials, key: AWS_SECRET_ACCESS_KEY }
