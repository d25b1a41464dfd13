# It has no token and no database: each visitor signs in with their own token.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtally-dashboard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: runtally-dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: runtally-dashboard}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: runtally-services
          args: [ui, "--listen=0.0.0.0:50080"]
          workingDir: /project
          envFrom:
            - configMapRef: {name: runtally-settings}
            - configMapRef: {name: runtally-dashboard}
          env:
            - {name: RUNTALLY_EXECUTOR, value: "runtally-executor:50051"}
            - {name: RUNTALLY_ACCOUNTING, value: "runtally-accounting:50052"}
          ports:
            - {name: web, containerPort: 50080}
          readinessProbe:
            tcpSocket: {port: web}
            periodSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: workflows, mountPath: /project/.runtally/workflows, readOnly: true}
      volumes:
        # The workflows that visitors can start.
        - name: workflows
          configMap: {name: runtally-workflows, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  name: runtally-dashboard
spec:
  selector: {app.kubernetes.io/name: runtally-dashboard}
  ports:
    - {name: web, port: 50080, targetPort: web}
