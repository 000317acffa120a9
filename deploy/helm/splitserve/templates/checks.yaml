{{- /* Values that would otherwise have no effect. */}}
{{- with .Values }}
{{- if and .token.existingSecret (not .token.enabled) }}
{{- fail "token.existingSecret needs token.enabled" }}
{{- end }}
{{- if and (or .tls.mutual .tls.serverName) (not .tls.secret) }}
{{- fail "tls.mutual and tls.serverName need tls.secret" }}
{{- end }}
{{- with .networkPolicy }}
{{- if and (or .clients .contextClients .scrapers) (not .enabled) }}
{{- fail "the lists of networkPolicy need networkPolicy.enabled" }}
{{- end }}
{{- end }}
{{- with .monitoring }}
{{- if and .alerts (not .podMonitor) }}
{{- fail "monitoring.alerts needs monitoring.podMonitor, which sets the labels that the rules select by" }}
{{- end }}
{{- if and .labels (not (or .podMonitor .dashboard)) }}
{{- fail "monitoring.labels needs monitoring.podMonitor or monitoring.dashboard" }}
{{- end }}
{{- end }}
{{- range $name, $role := pick . "context" "generation" }}
{{- range $resource, $_ := $role.resources.limits }}
{{- if hasSuffix "/gpu" $resource }}
{{- fail (printf "set %s.gpu to %s in place of the limit, or the server would run on the CPU" $name $resource) }}
{{- end }}
{{- end }}
{{- if and $role.autoscaling.enabled (gt (int $role.replicas) (int $role.autoscaling.maxReplicas)) }}
{{- fail (printf "%s.replicas is above autoscaling.maxReplicas" $name) }}
{{- end }}
{{- end }}
{{- if and .loadTest.args (not .loadTest.image) }}
{{- fail "loadTest.args needs loadTest.image" }}
{{- end }}
{{- if not ($.Files.Get (printf "ghz/%s.json" .loadTest.config)) }}
{{- fail (printf "loadTest.config: there is no %s.json in deploy/ghz" .loadTest.config) }}
{{- end }}
{{- end }}
