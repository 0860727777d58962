# UNTESTED on Kubernetes.
#
# A pod on each node, with XDP on the node's own NIC. Check a node with:
#   kubectl exec POD -- anyrdma doctor OTHER_NODE_IP
# XDP runs before the node's firewall and any NetworkPolicy, so set ANYRDMA_ALLOW to the nodes' network.
# Where the CNI has an XDP program on that NIC, it stays, and anyrdma uses udp.

apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: anyrdma
spec:
  selector:
    matchLabels: {app: anyrdma}
  template:
    metadata:
      labels: {app: anyrdma}
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: anyrdma
          # As built from the Containerfile.
          image: anyrdma
          imagePullPolicy: IfNotPresent
          # This only answers doctors, and attaches no XDP program.
          # For your own program: [run, --, PROGRAM, ARGUMENTS...]
          args: [doctor, --serve]
          env:
            - {name: ANYRDMA_CONFIG, value: /usr/local/share/anyrdma/profiles/virtio.toml}
            - {name: ANYRDMA_ALLOW, value: 10.0.0.0/16}
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - {name: ANYRDMA_METRICS, value: "$(NODE_IP):9791"}
          securityContext:
            # A container's capabilities are effective only for UID 0.
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, BPF, IPC_LOCK]
