{{- $values := .Values }}
{{- $name := .Release.Name }}
{{- $domain := printf "%s.%s.svc.%s" $name .Release.Namespace $values.clusterDomain }}
{{- if not (has (int $values.voters) (list 1 3 5)) }}{{ fail "voters must be 1, 3 or 5" }}{{ end }}
{{- if lt (int $values.replicas) (int $values.voters) }}{{ fail "replicas must not be below voters" }}{{ end }}
{{- $voters := list }}
{{- range until (int $values.voters) }}{{ $voters = append $voters (printf "%d@%s-%d.%s:9093" . $name . $domain) }}{{ end }}
{{- $copies := min 3 $values.replicas }}
{{- $hasLogins := hasPrefix "SASL_" $values.protocol }}
{{- $scheme := ternary "HTTPS" "HTTP" $hasLogins }}
{{- $settings := dict
  "cluster.id" $name
  "cluster.secret.file" "/etc/abreast/secret/secret"
  "controller.quorum.voters" (join "," $voters)
  "listeners" "CLIENT://:9092"
  "advertised.listeners" (printf "CLIENT://$(POD_NAME).%s:9092" $domain)
  "listener.security.protocol.map" (printf "CLIENT:%s,EXTERNAL:%s" $values.protocol $values.external.protocol)
  "inter.broker.listener.name" "CLIENT"
  "ssl.certificate.names" (printf "%s,%s.%s,%s.%s.svc,%s" $name $name .Release.Namespace $name .Release.Namespace $domain)
  "http.listener" "0.0.0.0:9102"
  "authentication.enable" $hasLogins
  "allow.anonymous" (not $hasLogins)
  "default.replication.factor" $copies
  "offsets.topic.replication.factor" $copies
  "transaction.state.log.replication.factor" $copies
  "min.insync.replicas" (max 1 (sub $copies 1))
}}
{{- with $values.external.address }}
{{- if and (hasPrefix "SASL_" $values.external.protocol) (not $hasLogins) }}
{{- fail "external.protocol has logins, and ACLs are enforced only if protocol has them too" }}
{{- end }}
{{- $_ := set $settings "listeners" "CLIENT://:9092,EXTERNAL://:9094" }}
{{- $_ := set $settings "advertised.listeners" (printf "%s,EXTERNAL://%s" (get $settings "advertised.listeners") .) }}
{{- end }}
{{- range $setting, $value := $values.settings }}{{ $_ := set $settings $setting $value }}{{ end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $values.replicas }}
  # No voter is ready before all of them have started.
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: abreast
      app.kubernetes.io/instance: {{ $name | quote }}
  template:
    metadata:
      labels: *labels
    spec:
      # A node hands its partitions over and syncs them before it ends.
      terminationGracePeriodSeconds: {{ ternary 1 300 $values.maintenance }}
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: abreast
                    app.kubernetes.io/instance: {{ $name | quote }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      containers:
        - name: abreast
          image: {{ $values.image | quote }}
          {{- if $values.maintenance }}
          command: [sleep, infinity]
          {{- else }}
          # A node that waits to found its cluster does not serve HTTP yet.
          startupProbe:
            httpGet: {path: /health, port: 9102, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /health, port: 9102, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready/replicas, port: 9102, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            periodSeconds: 5
          {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: KAFKA_NODE_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - {name: ABREAST_AS_NODE, value: "true"}
            {{- range $setting, $value := $settings }}
            - name: {{ printf "KAFKA_%s" $setting | upper | replace "." "_" | replace "-" "_" | quote }}
              value: {{ $value | quote }}
            {{- end }}
            {{- range $values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: kafka, containerPort: 9092}
            - {name: metrics, containerPort: 9102}
          resources: {{ toJson $values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/kafka/data}
            - {name: secret, mountPath: /etc/abreast/secret, readOnly: true}
            {{- range $values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: secret
          secret: {secretName: {{ default $name $values.secretName | quote }}}
        {{- range $values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ $values.storage.size | quote }}}}
