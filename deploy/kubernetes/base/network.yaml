# Nothing gets in or out but what these policies name.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-default
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: runtally}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-servers
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [runtally-accounting, runtally-executor]
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {runtally/client: "true"}
      ports: [{port: grpc}, {port: otlp-http}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-dashboard}
      ports: [{port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {runtally/monitoring: "true"}
      ports: [{port: status}]
  egress:
    # PostgreSQL, wherever it is.
    - ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-accounting
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-accounting}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-executor}
      ports: [{port: grpc}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-executor
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-executor}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-accounting}
      ports: [{port: 50052}]
    # Model APIs, git hosts and package registries, but no private or link-local address.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}, {port: 22}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-dashboard
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-dashboard}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {runtally/client: "true"}
      ports: [{port: web}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: runtally}
      ports: [{port: 50051}, {port: 50052}]
