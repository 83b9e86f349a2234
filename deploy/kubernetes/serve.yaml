apiVersion: apps/v1
kind: Deployment
metadata:
  name: pagepass-serve
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: pagepass-serve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pagepass-serve
    spec:
      # The pause before the stop, the drain, and a margin.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: serve
          image: pagepass
          args:
            - serve
            - /srv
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
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 20
            timeoutSeconds: 5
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
            - name: site
              mountPath: /srv
              readOnly: true
      volumes:
        - name: site
          persistentVolumeClaim:
            claimName: pagepass-site
            readOnly: true
---
apiVersion: v1
kind: Service
metadata:
  name: pagepass-serve
spec:
  selector:
    app.kubernetes.io/name: pagepass-serve
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pagepass-serve
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pagepass-serve
