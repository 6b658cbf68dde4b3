# Optional: where a cluster has no image volumes, rollout pods share each harness through this claim.
# Name a storage class that offers ReadWriteMany, then: kubectl apply -n NAMESPACE -f manifests/harness-claim
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lorimer-harnesses
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: nfs
  resources:
    requests:
      storage: 20Gi
