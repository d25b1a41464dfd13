apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runtally-workspaces
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtally-executor
spec:
  template:
    spec:
      containers:
        - name: server
          resources:
            requests: {cpu: 250m, memory: 512Mi}
