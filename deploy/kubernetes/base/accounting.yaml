apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtally-accounting
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: runtally-accounting}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: runtally-accounting}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9092"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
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
            matchLabels: {app.kubernetes.io/name: runtally-accounting}
      containers:
        - name: server
          image: runtally-services
          args:
            - serve
            - accounting
            - --listen=0.0.0.0:50052
            - --otlp-listen=0.0.0.0:4318
            - --status-listen=0.0.0.0:9092
          envFrom:
            - configMapRef: {name: runtally-settings}
          env:
            - name: RUNTALLY_DB
              valueFrom:
                secretKeyRef: {name: runtally-database, key: accounting-url}
            - {name: RUNTALLY_PRICES, value: /etc/runtally/prices/prices.yaml}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: otlp-http, containerPort: 4318}
            - {name: status, containerPort: 9092}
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
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /etc/runtally/tokens, readOnly: true}
            - {name: prices, mountPath: /etc/runtally/prices, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tokens
          secret:
            secretName: runtally-tokens
            defaultMode: 0440
            items:
              - {key: accounting-accepts, path: accepted}
        - {name: prices, configMap: {name: runtally-prices}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: runtally-accounting
spec:
  # Headless: clients see every replica's address, and spread their calls over them.
  clusterIP: None
  selector: {app.kubernetes.io/name: runtally-accounting}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc, appProtocol: grpc}
    - {name: otlp-http, port: 4318, targetPort: otlp-http}
