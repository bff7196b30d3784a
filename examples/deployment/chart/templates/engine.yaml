{{- $engine := .Values.engine }}
{{- $labels := include "ucm.labels" (dict "root" . "name" "vllm") }}
{{- if $engine.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-vllm
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int $engine.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- include "ucm.scraping" $engine.port | nindent 8 }}
    spec:
      {{- include "ucm.pod" . | nindent 6 }}
      containers:
        - name: vllm
          image: {{ .Values.image | quote }}
          command:
            - vllm
            - serve
            - {{ quote $engine.model }}
            - --port={{ int $engine.port }}
            - '--kv-transfer-config={"kv_connector": "UCMConnector", "kv_role": "kv_both"}'
          args: {{ toJson $engine.arguments }}
          env:
            - {name: UCM_SERVER, value: /run/ucm/ucm.sock}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm} # torch asks for the name, and the image has none for this id.
          ports:
            - {name: metrics, containerPort: {{ int $engine.port }}}
          # vLLM serves without its store, so no probe here checks the store.
          readinessProbe:
            httpGet: {path: /health, port: metrics}
          resources: {{ toJson $engine.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.store.socketFolder }}, type: DirectoryOrCreate}
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
{{- end }}
