# A pod is ready only when all its replicas are in sync, so a drain waits for the previous node to catch up.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: abreast
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
