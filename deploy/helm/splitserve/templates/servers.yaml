{{- range $role := list "context" "generation" }}
{{- $part := list $ $role }}
{{- $own := get $.Values $role }}
{{- $health := include "splitserve.port" "health" }}
{{- $resources := $own.resources | default dict }}
{{- $ranks := get (mergeOverwrite (dict) $.Values.options $own.options) "tensor-parallel" | default 1 | int }}
{{- if $own.gpu }}
{{- $resources = mergeOverwrite (dict "limits" (dict $own.gpu $ranks)) $resources }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "splitserve.metadata" $part }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  # A large model can take longer to download than the usual ten minutes.
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {{ toJson $own.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "splitserve.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "splitserve.selector" $part | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "splitserve.podSettings" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.preStopSeconds $.Values.drainSeconds 5 }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{- with get $own $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "splitserve.selector" $part | nindent 14 }}
      containers:
        - name: server
          image: {{ required "image: build one from deploy/Dockerfile, and name it here" $.Values.image | quote }}
          {{- include "splitserve.containerSettings" $ | nindent 10 }}
          args:
            {{- include "splitserve.arguments" $part | nindent 12 }}
          env:
            {{- include "splitserve.tokenVariable" $ | nindent 12 }}
            {{- with $.Values.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- range $.Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ include "splitserve.port" $role }}}
            - {name: http, containerPort: {{ include "splitserve.port" "http" }}}
            - {name: metrics, containerPort: {{ include "splitserve.port" "metrics" }}}
            - {name: health, containerPort: {{ $health }}}
          # The kubelet speaks no TLS, so all probes go to the health port. Liveness holds during the download.
          startupProbe:
            grpc: {port: {{ $health }}, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            grpc: {port: {{ $health }}, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: {{ $health }}}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
          lifecycle:
            preStop:
              sleep: {seconds: {{ $.Values.preStopSeconds }}}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if gt $ranks 1 }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- include "splitserve.tlsMount" $ | nindent 12 }}
            {{- range $.Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: cache
          {{- $.Values.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - {name: tmp, emptyDir: {}}
        {{- if gt $ranks 1 }}
        # NCCL needs more than a container's usual 64 MB.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- end }}
        {{- include "splitserve.tlsVolume" $ | nindent 8 }}
        {{- range $.Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
{{ include "splitserve.metadata" $part }}
  {{- with $own.service }}
  annotations: {{ toJson .annotations }}
  {{- end }}
spec:
  {{- if eq $role "context" }}
  # Generation servers choose among the pods themselves, so the name must give each pod's address.
  clusterIP: None
  {{- else }}
  type: {{ $own.service.type }}
  {{- end }}
  selector:
    {{- include "splitserve.selector" $part | nindent 4 }}
  ports:
    - {name: grpc, port: {{ include "splitserve.port" $role }}, targetPort: grpc}
    {{- if eq $role "generation" }}
    - {name: http, port: {{ include "splitserve.port" "http" }}, targetPort: http}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "splitserve.metadata" $part }}
spec:
  maxUnavailable: {{ $own.maxDisrupted }}
  # Or a pod that cannot start would hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "splitserve.selector" $part | nindent 6 }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "splitserve.metadata" $part }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "splitserve.name" $part }}}
  minReplicas: {{ $own.replicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ quote $own.autoscaling.metric }}}
        target: {type: AverageValue, averageValue: {{ toJson $own.autoscaling.averageValue | quote }}}
{{- end }}
{{- end }}
