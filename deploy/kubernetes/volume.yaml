# The model files. A model contains its training rows, so restrict access to this volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: knnserve-models
  labels:
    app.kubernetes.io/name: knnserve
spec:
  # Pods on any node read it while a training job writes to it. If the cluster's default storage
  # cannot do that, name a storageClassName that can, such as one on NFS.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 5Gi
