apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtally-executor
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: runtally-executor}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: runtally-executor}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9091"}
    spec:
      serviceAccountName: runtally-executor
      enableServiceLinks: false
      # preStop, then --grace-seconds, then time to stop the remaining calls and flush their usage.
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: runtally-executor}
      containers:
        - name: server
          image: runtally
          args:
            - serve
            - executor
            - --listen=0.0.0.0:50051
            - --status-listen=0.0.0.0:9091
            - --accounting=runtally-accounting:50052
            - --data-dir=/var/lib/runtally
            - --launcher=kubernetes
            - --pod-listen=$(POD_IP):50053
            - --max-runs=64
            - --grace-seconds=270
          envFrom:
            - configMapRef: {name: runtally-settings}
          env:
            - name: RUNTALLY_DB
              valueFrom:
                secretKeyRef: {name: runtally-database, key: executor-url}
            - {name: RUNTALLY_TOKEN_FILE, value: /etc/runtally/tokens/executor}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: runs, containerPort: 50053}
            - {name: status, containerPort: 9091}
          startupProbe:
            httpGet: {path: /livez, port: status}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: status}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            # Clients get time to learn that this pod is going.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /etc/runtally/tokens, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/runtally}
            - {name: workspaces, mountPath: /var/lib/runtally}
      volumes:
        - name: tokens
          secret:
            secretName: runtally-tokens
            defaultMode: 0440
            items:
              - {key: executor-accepts, path: accepted}
              - {key: executor, path: executor}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
        - name: workspaces
          persistentVolumeClaim: {claimName: runtally-workspaces}
---
apiVersion: v1
kind: Service
metadata:
  name: runtally-executor
spec:
  # Headless: clients see every replica's address, and spread their calls over them.
  clusterIP: None
  selector: {app.kubernetes.io/name: runtally-executor}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runtally-workspaces
spec:
  # Any executor may take over any run, so all of them mount this. A run's pod gets a part.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
