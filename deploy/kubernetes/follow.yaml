apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pagepass-follow
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pagepass-follow
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pagepass-follow
    spec:
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      securityContext:
        # The pods' logs are root's, and only their owner may read them.
        runAsUser: 0
        runAsGroup: 0
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: follow
          image: pagepass
          args:
            - follow
            - /var/log/pods/*/*/*.log
            - --to=pagepass-collect-0.pagepass-collect:7514
            - --host=$(NODE_NAME)
            - --state=/var/lib/pagepass
            - --token-file=/run/pagepass/token
            - --metrics=:9100
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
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
              cpu: 20m
              memory: 32Mi
            limits:
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: pods
              mountPath: /var/log/pods
              readOnly: true
            - name: state
              mountPath: /var/lib/pagepass
            - name: token
              mountPath: /run/pagepass
              readOnly: true
      volumes:
        - name: token
          secret:
            secretName: pagepass-token
            defaultMode: 0440
            # Not the token that reads the logs of every node.
            items:
              - key: token
                path: token
        - name: pods
          hostPath:
            path: /var/log/pods
        # On the node, so that a new pod goes on where the last one stopped.
        - name: state
          hostPath:
            path: /var/lib/pagepass-follow
            type: DirectoryOrCreate
