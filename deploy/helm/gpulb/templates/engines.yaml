{{- range $pool, $engine := include "gpulb.engines" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $engine.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $engine.labels | nindent 4 }}
spec:
  clusterIP: None
  # gpulb's own probes decide. Unlike the kubelet's, they can tell a busy engine from a dead one.
  publishNotReadyAddresses: true
  selector: {{- toYaml $engine.labels | nindent 4 }}
  ports:
    - {name: http, port: {{ $engine.port }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $engine.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $engine.labels | nindent 4 }}
spec:
  {{- if not $engine.autoscale }}
  replicas: {{ $engine.replicas }}
  {{- end }}
  progressDeadlineSeconds: 3600
  {{- include "gpulb.given" (list $engine "strategy") | indent 2 }}
  selector:
    matchLabels: {{- toYaml $engine.labels | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $engine.labels | nindent 8 }}
      {{- with $engine.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named vllm would set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $engine.drainSeconds 20 }}
      {{- include "gpulb.given" (list $.Values "imagePullSecrets") | indent 6 }}
      {{- include "gpulb.given" (list $engine "runtimeClassName" "nodeSelector" "tolerations" "affinity") | indent 6 }}
      containers:
        - name: engine
          image: {{ required (printf "engines.%s.image is required" $pool) $engine.image | quote }}
          {{- include "gpulb.given" (list $engine "command" "args" "env" "resources") | indent 10 }}
          ports:
            - {name: http, containerPort: {{ $engine.port }}}
          readinessProbe:
            httpGet: {path: {{ quote $engine.healthPath }}, port: http}
            timeoutSeconds: 10
          lifecycle:
            # The agent holds this lock until the backend is empty. Only then is the engine stopped.
            preStop:
              exec: {command: [flock, /drain, "true"]}
          volumeMounts:
            - {name: drain, mountPath: /drain}
            - {name: shm, mountPath: /dev/shm}
            {{- with $engine.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        - name: agent
          {{- include "gpulb.image" $ | nindent 10 }}
          command: [flock, --no-fork, /drain, gpulb, agent]
          args:
            - --proxy=http://{{ include "gpulb.name" $ }}-admin:8402
            - --backend=http://localhost:{{ $engine.port }}
            - --advertise=http://$(POD_IP):{{ $engine.port }}
            - --name=$(POD_NAME)
            - --pool={{ $pool }}
            - --drain-timeout={{ int $engine.drainSeconds }}s
            {{- with $engine.agent.args }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: GPULB_AGENT_SECRET
              valueFrom:
                secretKeyRef: {name: {{ include "gpulb.secretName" $ }}, key: agent-secret}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            {{- if $engine.agent.readsNodeGpus }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- end }}
          {{- include "gpulb.given" (list $engine.agent "resources") | indent 10 }}
          volumeMounts:
            - {name: drain, mountPath: /drain}
      volumes:
        - {name: drain, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- with $engine.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
