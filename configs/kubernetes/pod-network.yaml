# UNTESTED on Kubernetes. The tests have the same network: a veth on a VXLAN overlay, with MTU 1450.
#
# Two unprivileged pods on the udp link, which only answer until you give them work:
#   kubectl exec anyrdma-0 -- anyrdma doctor anyrdma-1.anyrdma
# Peers must use each other's pod addresses. A Service's cluster IP is NAT, which breaks the ICRC.

apiVersion: v1
kind: Service
metadata:
  name: anyrdma
spec:
  clusterIP: None
  selector: {app: anyrdma}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: anyrdma
spec:
  serviceName: anyrdma
  replicas: 2
  selector:
    matchLabels: {app: anyrdma}
  template:
    metadata:
      labels: {app: anyrdma}
    spec:
      containers:
        - name: anyrdma
          # As built from the Containerfile.
          image: anyrdma
          imagePullPolicy: IfNotPresent
          # For your own program: [run, --, PROGRAM, ARGUMENTS...]
          args: [doctor, --serve]
          env:
            - {name: ANYRDMA_METRICS, value: "0.0.0.0:9791"}
          ports:
            - {name: metrics, containerPort: 9791}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
# The udp link goes through the kernel, so this holds for it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: anyrdma
spec:
  podSelector:
    matchLabels: {app: anyrdma}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: anyrdma}
    - ports:
        - {protocol: TCP, port: metrics}
