{{- $store := .Values.store }}
{{- $labels := include "ucm.labels" (dict "root" . "name" "ucm") }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-store
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $store.takeOver }}
      maxUnavailable: {{ ternary 0 1 $store.takeOver }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- include "ucm.scraping" $store.port | nindent 8 }}
    spec:
      {{- include "ucm.pod" . | nindent 6 }}
      # The store writes on for up to 10 s after SIGTERM, and then frees its pool.
      terminationGracePeriodSeconds: 30
      initContainers:
        # Kubernetes makes a host folder for root alone, whatever the pod's fsGroup.
        - name: folders
          image: {{ .Values.image | quote }}
          # This also takes over the files that a store under another user has left there.
          command:
            - sh
            - -ec
            - for f in /run/ucm /cache; do [ "`stat -c %u $f`" = $0 ] || chown -R $0:$0 $f; done
            - "{{ int .Values.user }}"
          env:
            {{- include "ucm.noGpus" . | nindent 12 }}
          # A ResourceQuota refuses a container without resources. These add nothing to the pod's.
          resources: {{ toJson $store.resources }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: cache, mountPath: /cache}
      containers:
        - name: ucm
          image: {{ .Values.image | quote }}
          command: [ucm, serve, --metrics, "$(POD_IP):{{ int $store.port }}"]
          {{- if $store.takeOver }}
          args: [--take-over, --linger]
          {{- end }}
          env:
            {{- include "ucm.noGpus" . | nindent 12 }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: UCM_SERVER, value: /run/ucm/ucm.sock}
            - {name: UCM_DISK_PATH, value: /cache}
            # `ucm doctor` needs these two, because it imports vLLM.
            - {name: HOME, value: /tmp}
            - {name: USER, value: ucm}
            {{- range $key, $value := $store.settings }}
            - {name: {{ printf "UCM_%s" (upper $key) | quote }}, value: {{ quote $value }}}
            {{- end }}
            {{- if $store.keySecret }}
            - {name: UCM_KEY_FILE, value: /etc/ucm/keys}
            {{- end }}
            {{- if $store.peerSecret }}
            - {name: UCM_PEER_ADDRESS, value: $(POD_IP)}
            {{- end }}
          {{- with compact (list $store.remoteSecret $store.peerSecret) }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int $store.port }}}
          # A new server opens its port only after the handoff, which may take 35 s.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson $store.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/ucm}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if $store.keySecret }}
            - {name: keys, mountPath: /etc/ucm, readOnly: true}
            {{- end }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote $store.socketFolder }}, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: {{ quote $store.diskFolder }}, type: DirectoryOrCreate}
        - {name: tmp, emptyDir: {}}
        {{- with $store.keySecret }}
        - name: keys
          secret: {secretName: {{ quote . }}, defaultMode: 288} # 0440
        {{- end }}
{{- if and $store.peerSecret $store.peerNetworkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-store
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $labels | nindent 14 }}
    - ports:
        - port: metrics
{{- end }}
{{- if $store.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
