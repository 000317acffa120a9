{{/* Templates that take a list get the root, and then the name of a part: context, generation, token... */}}

{{/* A release's name has at most 53 characters, and a Service's 63, so only the longest are cut. */}}
{{- define "splitserve.name" -}}
{{ (first .).Release.Name | trunc 52 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "splitserve.release" -}}
app.kubernetes.io/name: splitserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "splitserve.selector" -}}
{{ include "splitserve.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* It ends with the labels, so that a caller can add more. */}}
{{- define "splitserve.metadata" -}}
metadata:
  name: {{ include "splitserve.name" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels:
    {{- include "splitserve.selector" . | nindent 4 }}
{{- end }}

{{- define "splitserve.port" -}}
{{ get (dict "generation" 50051 "context" 50052 "health" 50053 "http" 8000 "metrics" 9090) . }}
{{- end }}

{{- define "splitserve.address" -}}
{{ include "splitserve.name" . }}:{{ include "splitserve.port" (last .) }}
{{- end }}

{{- define "splitserve.job" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{- define "splitserve.tokenSecret" -}}
{{ .Values.token.existingSecret | default (include "splitserve.name" (list . "token")) }}
{{- end }}

{{- define "splitserve.tokenVariable" -}}
{{- if .Values.token.enabled -}}
- name: SPLITSERVE_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "splitserve.tokenSecret" . | quote }}, key: token}
{{- end }}
{{- end }}

{{- define "splitserve.tlsVolume" -}}
{{- with .Values.tls.secret -}}
- name: tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}

{{- define "splitserve.tlsMount" -}}
{{- if .Values.tls.secret -}}
- {name: tls, mountPath: /tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "splitserve.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- end }}

{{- define "splitserve.containerSettings" -}}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "splitserve.arguments" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $own := get $values $role }}
{{- $tls := $values.tls }}
{{- $dials := eq $role "generation" }}
{{- /* An empty one is not passed, and is still not the user's to set. */}}
{{- $service := include "splitserve.name" (list $root "context") }}
{{- /* In full: while no pod is ready, a short name would be looked up in the node's search domains too. */}}
{{- $contexts := printf "%s.%s.svc.%s.:%s" $service $root.Release.Namespace $values.clusterDomain (include "splitserve.port" "context") }}
{{- $flags := dict
  "model" $values.model
  "device" (ternary "cpu" "cuda" (empty $own.gpu))
  "port" (include "splitserve.port" $role)
  "http-port" (include "splitserve.port" "http")
  "metrics-port" (include "splitserve.port" "metrics")
  "health-port" (include "splitserve.port" "health")
  "drain-seconds" $values.drainSeconds
  "token" ""
  "tls-cert" (and $tls.secret "/tls/tls.crt")
  "tls-key" (and $tls.secret "/tls/tls.key")
  "tls-client-ca" (ternary "/tls/ca.crt" "" $tls.mutual)
  "context" (ternary $contexts "" $dials)
  "context-ca" (ternary (and $tls.secret "/tls/ca.crt") "" $dials)
  "context-tls-name" (ternary (and $tls.secret (or $tls.serverName $service)) "" $dials)
}}
{{- $options := mergeOverwrite (dict) $values.options $own.options }}
{{- range keys $options }}
{{- if hasKey $flags . }}
{{- fail (printf "the option %s is set by the chart, from its other values" .) }}
{{- end }}
{{- end -}}
- {{ $role }}
{{- range $name, $value := mergeOverwrite $options $flags }}
{{- if kindIs "bool" $value }}
- --{{ ternary "" "no-" $value }}{{ $name }}
{{- else if not (kindIs "string" $value) }}
{{- /* Printed plainly, a large number would have an exponent. */}}
- --{{ $name }}={{ toJson $value }}
{{- else if $value }}
- {{ printf "--%s=%s" $name $value | quote }}
{{- end }}
{{- end }}
{{- end }}
