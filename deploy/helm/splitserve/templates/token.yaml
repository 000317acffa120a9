{{- if and .Values.token.enabled (not .Values.token.existingSecret) }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "splitserve.tokenSecret" .) }}
apiVersion: v1
kind: Secret
{{ include "splitserve.metadata" (list . "token") }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) $installed | quote }}
{{- end }}
