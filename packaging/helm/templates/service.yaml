# Gives each pod its name. The nodes have to find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: abreast
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  ports:
    - {name: kafka, port: 9092}
    - {name: native, port: 9092, protocol: UDP}
    - {name: metrics, port: 9102}
