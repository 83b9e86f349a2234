# A cache in two tiers. Clients ask the edge on their own node, and each edge asks the one shard that
# a hash of the path chooses. So the origin is asked once for each object.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pagepass-shard
spec:
  # Each needs a --proxy line in the edge.
  replicas: 3
  serviceName: pagepass-shard
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: pagepass-shard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pagepass-shard
    spec:
      # The pause before the stop, the drain, and a margin.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: serve
          image: pagepass
          args:
            - serve
            - --proxy=/=https://example.org
            - --store=/srv/store
            - --store-size=450G
            - --spool-size=0
            - --listen=:8080
            - --health=/healthz
            - --metrics=:9100
            - --drain-timeout=30s
            - --cache-size=64MiB
          ports:
            - name: http
              containerPort: 8080
            - name: metrics
              containerPort: 9100
          readinessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 5
          lifecycle:
            # Clients go on arriving until every node has heard that this pod is leaving.
            preStop:
              sleep:
                seconds: 5
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              # There is a worker for each whole core of this.
              cpu: "2"
              # The page cache counts against this, so leave room for the files that are popular.
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: store
              mountPath: /srv
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 500Gi
---
apiVersion: v1
kind: Service
metadata:
  name: pagepass-shard
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: pagepass-shard
  ports:
    - name: http
      port: 8080
      targetPort: http
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pagepass-edge
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pagepass-edge
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pagepass-edge
    spec:
      # The pause before the stop, the drain, and a margin.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: serve
          image: pagepass
          args:
            - serve
            - --proxy=/=http://pagepass-shard-0.pagepass-shard:8080
            - --proxy=/=http://pagepass-shard-1.pagepass-shard:8080
            - --proxy=/=http://pagepass-shard-2.pagepass-shard:8080
            - --proxy-balance=path-hash
            - --proxy-health=/healthz
            - --store=/srv/store
            - --store-size=18G
            - --spool-size=0
            - --listen=:8080
            - --health=/healthz
            - --metrics=:9100
            - --drain-timeout=30s
            - --cache-size=64MiB
          ports:
            - name: http
              containerPort: 8080
            - name: metrics
              containerPort: 9100
          readinessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 5
          lifecycle:
            # Clients go on arriving until every node has heard that this pod is leaving.
            preStop:
              sleep:
                seconds: 5
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              # There is a worker for each whole core of this.
              cpu: "2"
              # The page cache counts against this, so leave room for the files that are popular.
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: store
              mountPath: /srv
      volumes:
        - name: store
          emptyDir:
            sizeLimit: 25Gi
---
apiVersion: v1
kind: Service
metadata:
  name: pagepass-edge
spec:
  internalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: pagepass-edge
  ports:
    - name: http
      port: 80
      targetPort: http
