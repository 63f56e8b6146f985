# The KV cache that the engines of a node share. See docs/guides/deployment.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tokenferry-cache
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenferry-cache}
  # A node cannot hold two pools, and a second server refuses a live socket.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 60
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenferry-cache}
    spec:
      nodeSelector: {tokenferry-cache: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      # On SIGTERM the server finishes its writes to the disk.
      terminationGracePeriodSeconds: 120
      initContainers:
        # The kubelet makes both folders for root, and applies no fsGroup to them.
        - name: folders
          image: &image registry.example/tokenferry:0.1.0  # Your own build.
          command:
            - sh
            - -ec
            - |
              chown 7470:7470 /run/tokenferry /var/cache/tokenferry
              chmod 750 /run/tokenferry
              chmod 700 /var/cache/tokenferry
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          resources: &resources
            # The pool, and room for the index and the process.
            requests: {cpu: "2", memory: 68Gi}
            limits: {cpu: "2", memory: 68Gi}
          volumeMounts: &mounts
            - {name: socket, mountPath: /run/tokenferry}
            - {name: disk, mountPath: /var/cache/tokenferry}
      containers:
        - name: cache
          image: *image
          command:
            - tokenferry
            - cache
            - serve
            - --socket=/run/tokenferry/socket
            - --mode=660
            - --capacity=64GiB
            - --disk=/var/cache/tokenferry
            - --disk-capacity=500GB
          readinessProbe:
            exec:
              command: [tokenferry, cache, stats, --socket=/run/tokenferry/socket]
            periodSeconds: 30
            timeoutSeconds: 15
          securityContext:
            runAsUser: 7470
            runAsGroup: 7470  # Engines need this group.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: *resources
          volumeMounts: *mounts
      volumes:
        - name: socket
          hostPath: {path: /run/tokenferry, type: DirectoryOrCreate}
        - name: disk
          hostPath: {path: /var/cache/tokenferry, type: DirectoryOrCreate}
