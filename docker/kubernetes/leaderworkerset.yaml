# Cosmos3-Nano on 2 hosts with 2 GPUs each. It needs the LeaderWorkerSet controller and a Secret:
#   kubectl create secret generic mstar \
#     --from-literal=api-key="$(openssl rand -hex 32)" --from-literal=cluster-token="$(openssl rand -hex 32)" \
#     --from-literal=database-url=postgresql://USER:PASSWORD@HOST/NAME
# Every pod runs the same command, and finds its place from the LWS_* variables that the controller sets.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: mstar-hosts
spec:
  replicas: 2
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 0, maxUnavailable: 1} # a surge would wait for spare GPUs
  startupPolicy: LeaderCreated # the leader is ready only once the others have joined
  leaderWorkerTemplate:
    size: 2
    restartPolicy: None # the default would recreate the whole group, which the server recovers in place
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/name: mstar, app.kubernetes.io/instance: mstar-hosts}
      spec:
        terminationGracePeriodSeconds: 960 # the pause below, drain_timeout_s of 900, and time to stop
        enableServiceLinks: false
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch # or each start would visit every kept video
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: mstar
            image: mstar:cuda # built with GUARDRAIL=cosmos_guardrail; replace it with where you pushed it
            # args and not command, which would replace the image's init.
            args: [serve, cosmos3_nano_tp2_sp2, --device, cuda, --host, 0.0.0.0, --port, "8000"]
            env:
              - name: MSTAR_API_KEY
                valueFrom: {secretKeyRef: {name: mstar, key: api-key}}
              - name: MSTAR_CLUSTER_TOKEN
                valueFrom: {secretKeyRef: {name: mstar, key: cluster-token}}
              - name: MSTAR_DATABASE_URL
                valueFrom: {secretKeyRef: {name: mstar, key: database-url}}
              - name: HF_TOKEN
                valueFrom: {secretKeyRef: {name: mstar, key: hf-token, optional: true}}
            ports:
              - {name: http, containerPort: 8000}
              - {name: control, containerPort: 29500}
            # The port opens long before the model is warm, so a TCP probe would pass too early.
            startupProbe:
              httpGet: {path: /health/live, port: http}
              periodSeconds: 2
              failureThreshold: 60
            livenessProbe: # stays 200 while weights load and while the server recovers
              httpGet: {path: /health/live, port: http}
              periodSeconds: 10
              failureThreshold: 3
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 2
              failureThreshold: 2
            lifecycle:
              preStop: # lets the Service drop the pod before it starts to refuse requests
                exec: {command: [sleep, "5"]}
            resources:
              requests: {cpu: "4", memory: 56Gi}
              limits: {nvidia.com/gpu: 2}
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
              - {name: tmp, mountPath: /tmp}
              - {name: cache, mountPath: /cache}
              - {name: results, mountPath: /results} # the image's MSTAR_RESULTS_FOLDER
        volumes:
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
          - {name: tmp, emptyDir: {}} # the workers' sockets, and snapshots on their way
          - {name: cache, emptyDir: {}} # a persistent claim saves each new pod the download
          - {name: results, persistentVolumeClaim: {claimName: mstar-hosts-results}}
---
apiVersion: v1
kind: Service
metadata:
  name: mstar-hosts-api # the controller takes the set's own name for its headless Service
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: mstar-hosts
    leaderworkerset.sigs.k8s.io/worker-index: "0" # followers are ready too, but serve no API
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mstar-hosts
spec:
  podSelector:
    matchLabels: {leaderworkerset.sigs.k8s.io/name: mstar-hosts}
  policyTypes: [Ingress]
  ingress:
    # torch's store, gloo and NCCL take any free port and ask for no credentials: only peers may reach them.
    - from:
        - podSelector:
            matchLabels: {leaderworkerset.sigs.k8s.io/name: mstar-hosts}
    - from:
        - podSelector:
            matchLabels: {mstar-client: "true"}
      ports: [{protocol: TCP, port: 8000}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mstar-hosts-results
spec:
  accessModes: [ReadWriteMany] # every pod serves every job's files
  resources:
    requests: {storage: 20Gi} # results.max_bytes, and the snapshots of running jobs
