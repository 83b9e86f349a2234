apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pagepass-collect
spec:
  # A follower's place is kept by one collector. For more, give each its own followers.
  replicas: 1
  serviceName: pagepass-collect
  selector:
    matchLabels:
      app.kubernetes.io/name: pagepass-collect
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pagepass-collect
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: collect
          image: pagepass
          args:
            - collect
            - /var/lib/pagepass/logs
            - --listen=:7514
            - --token-file=/run/pagepass/token
            - --read-token-file=/run/pagepass/read-token
            - --require-tls
            - --metrics=:9100
          ports:
            - name: logs
              containerPort: 7514
            - name: metrics
              containerPort: 9100
          startupProbe:
            httpGet:
              path: /metrics
              port: metrics
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
            periodSeconds: 5
          livenessProbe:
            httpGet:
              path: /metrics
              port: metrics
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: logs
              mountPath: /var/lib/pagepass
            - name: token
              mountPath: /run/pagepass
              readOnly: true
      volumes:
        - name: token
          secret:
            secretName: pagepass-token
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata:
        name: logs
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            # Nothing is deleted unless you add an argument such as --keep-size=90G.
            storage: 100Gi
---
apiVersion: v1
kind: Service
metadata:
  name: pagepass-collect
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: pagepass-collect
  ports:
    - name: logs
      port: 7514
      targetPort: logs
