{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range $role := list "context" "generation" }}
{{- $part := list $ $role }}
{{- $others := ternary $policy.contextClients $policy.clients (eq $role "context") }}
{{- $ours := ternary "generation" "load-test" (eq $role "context") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "splitserve.metadata" $part }}
spec:
  podSelector:
    matchLabels:
      {{- include "splitserve.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  # Probes need no rule, since a pod's own node may always reach it.
  ingress:
    - ports:
        - port: {{ include "splitserve.port" $role }}
        {{- if eq $role "generation" }}
        - port: {{ include "splitserve.port" "http" }}
        {{- end }}
      {{- if or $others (eq $role "context") }}
      from:
        - podSelector:
            matchLabels:
              {{- include "splitserve.selector" (list $ $ours) | nindent 14 }}
        {{- range $others }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
    {{- if eq (get (mergeOverwrite (dict) $.Values.options (get $.Values $role).options) "kv-transport") "nixl" }}
    # NIXL listens on ports of its own choice, and either side may dial.
    - from:
        - podSelector:
            matchLabels:
              {{- include "splitserve.selector" (list $ (ternary "generation" "context" (eq $role "context"))) | nindent 14 }}
    {{- end }}
    - ports: [{port: {{ include "splitserve.port" "metrics" }}}]
      from: {{ $policy.scrapers | default (list (dict "namespaceSelector" dict)) | toJson }}
{{- end }}
{{- end }}
