apiVersion: apps/v1
kind: Deployment
metadata:
  name: knnserve
  labels:
    app.kubernetes.io/name: knnserve
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels:
      app.kubernetes.io/name: knnserve
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: knnserve
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # KNNSERVE_DRAIN_SECONDS, then up to 20 s for the requests in flight.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: knnserve
          image: knnserve:0.3.0 # Replace with where you pushed it.
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          env:
            - name: KNNSERVE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: knnserve
                  key: api-key
            # Every *.joblib file in the volume is served, under its name.
            - name: KNNSERVE_MODEL
              value: /models
            - name: KNNSERVE_GRPC_PORT
              value: "8001"
            - name: KNNSERVE_WATCH
              value: "true"
            # The delay after SIGTERM in which the cluster stops routing requests to the pod.
            - name: KNNSERVE_DRAIN_SECONDS
              value: "5"
          # Five minutes, because the kernels are recompiled if the CPU differs from the builder's.
          startupProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { cpu: "2", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # A subPath mount would keep the old file when a model is replaced.
            - { name: model, mountPath: /models, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: model
          persistentVolumeClaim:
            claimName: knnserve-models
            readOnly: true
        - name: tmp
          emptyDir:
            sizeLimit: 256Mi
