apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtally-accounting
spec:
  template:
    spec:
      containers:
        - name: server
          volumeMounts:
            - {name: tls, mountPath: /etc/runtally/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: runtally-accounting-tls, defaultMode: 0440}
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
          volumeMounts:
            - {name: tls, mountPath: /etc/runtally/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: runtally-executor-tls, defaultMode: 0440}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtally-dashboard
spec:
  template:
    spec:
      containers:
        - name: server
          volumeMounts:
            - {name: tls, mountPath: /etc/runtally/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: runtally-dashboard-tls, defaultMode: 0440}
