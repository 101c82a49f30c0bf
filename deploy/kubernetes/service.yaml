apiVersion: v1
kind: Service
metadata:
  name: knnserve
  labels:
    app.kubernetes.io/name: knnserve
spec:
  selector:
    app.kubernetes.io/name: knnserve
  ports:
    - { name: http, port: 80, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
