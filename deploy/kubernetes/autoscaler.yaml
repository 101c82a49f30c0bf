apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: knnserve
  labels:
    app.kubernetes.io/name: knnserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: knnserve }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
