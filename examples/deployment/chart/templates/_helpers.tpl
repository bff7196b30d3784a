{{- define "ucm.labels" -}}
app.kubernetes.io/name: {{ .name }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- end }}

{{- define "ucm.scraping" -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ . | quote }}
{{- end }}

{{- define "ucm.pod" -}}
automountServiceAccountToken: false
# Otherwise a Service named ucm would set variables that begin with UCM_.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int .Values.user }}
  runAsGroup: {{ int .Values.user }}
  fsGroup: {{ int .Values.user }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
vLLM's image sets this variable to "all". Where NVIDIA's runtime is the default, a container that
asks Kubernetes for no GPU would then get every one. With "void", that runtime adds nothing to it.
*/}}
{{- define "ucm.noGpus" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}
