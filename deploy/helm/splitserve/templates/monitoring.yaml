{{- $monitoring := .Values.monitoring }}
{{- $job := include "splitserve.job" . }}
{{- $labels := ternary "" (toYaml $monitoring.labels | nindent 4) (empty $monitoring.labels) }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "splitserve.metadata" (list . "servers") }}{{ $labels }}
spec:
  selector:
    matchLabels:
      {{- include "splitserve.release" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: role, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "splitserve.metadata" (list . "alerts") }}{{ $labels }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job="splitserve"` (printf "job=%q" $job) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
{{ include "splitserve.metadata" (list . "dashboard") }}{{ $labels }}
    grafana_dashboard: "1"
data:
  splitserve.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
