{{- $test := .Values.loadTest }}
{{- if $test.image }}
{{- $part := list . "load-test" }}
{{- $tls := .Values.tls }}
apiVersion: v1
kind: ConfigMap
{{ include "splitserve.metadata" $part }}
data:
  config.json: {{ .Files.Get (printf "ghz/%s.json" $test.config) | quote }}
---
apiVersion: batch/v1
kind: Job
{{ include "splitserve.metadata" $part }}
  annotations: {helm.sh/hook: test}
spec:
  backoffLimit: 0
  # Uninstalling leaves a hook behind.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "splitserve.selector" $part | nindent 8 }}
    spec:
      {{- include "splitserve.podSettings" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: ghz
          image: {{ quote $test.image }}
          {{- include "splitserve.containerSettings" . | nindent 10 }}
          args:
            - --config=/ghz-config/config.json
            {{- if .Values.token.enabled }}
            - '--metadata={"authorization": "Bearer $(SPLITSERVE_TOKEN)"}'
            {{- end }}
            - {{ ternary "--insecure" "--cacert=/tls/ca.crt" (empty $tls.secret) }}
            {{- with $tls.serverName }}
            - {{ print "--cname=" . | quote }}
            {{- end }}
            {{- if $tls.mutual }}
            - --cert=/tls/tls.crt
            - --key=/tls/tls.key
            {{- end }}
            {{- range $test.args }}
            - {{ quote . }}
            {{- end }}
            - {{ include "splitserve.address" (list . "generation") }}
          env:
            {{- include "splitserve.tokenVariable" . | nindent 12 }}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          volumeMounts:
            - {name: config, mountPath: /ghz-config, readOnly: true}
            {{- include "splitserve.tlsMount" . | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ include "splitserve.name" $part }}}
        {{- include "splitserve.tlsVolume" . | nindent 8 }}
{{- end }}
