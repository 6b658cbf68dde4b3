# Everything for a first run under Argo, in the namespace `lorimer`, with a MinIO and an MLflow of its own.
# Create the Secret lorimer-credentials yourself: MinIO takes its keys from it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lorimer
resources:
  - ../argo
  - artifacts.yaml
  - minio.yaml
  - mlflow.yaml
configMapGenerator:
  - name: lorimer-settings
    options: { disableNameSuffixHash: true }
    literals:
      - LORIMER_STORE=s3://lorimer/runs
      - AWS_ENDPOINT_URL=http://lorimer-minio:9000
      - MLFLOW_TRACKING_URI=http://lorimer-mlflow:5000
images:
  # MLflow's server runs from the stage image. Name the one that you pushed.
  - name: lorimer
    newName: localhost/lorimer
