apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runtally-workspaces
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
