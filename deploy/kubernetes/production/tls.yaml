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
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: runtally-retention
spec:
  jobTemplate:
    spec:
      template:
        spec:
          containers:
            - name: client
              volumeMounts:
                - {name: tls, mountPath: /etc/runtally/tls, readOnly: true}
          volumes:
            # Under mutual TLS it needs a certificate, like the services' other client.
            - name: tls
              secret: {secretName: runtally-dashboard-tls, defaultMode: 0440}
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: runtally-run
template:
  spec:
    containers:
      - name: nodes
        volumeMounts:
          - {name: tls, mountPath: /etc/runtally/tls, readOnly: true}
    volumes:
      # Only the authority. Nodes must never see the executor's key.
      - name: tls
        secret:
          secretName: runtally-executor-tls
          items:
            - {key: ca.crt, path: ca.crt}
